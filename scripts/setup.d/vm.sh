#!/bin/sh
# Unpack Debian's 6.1 kernel into .cache/, for the tests that boot it under QEMU. It is not installed.
set -eu
cd "$(dirname "$0")/../.."
[ -d .cache/vm/linux-6.1 ] && exit 0
# The archive keeps only recent kernels, so an old package list may name one that is gone.
scripts/as-root.sh apt-get -qq update
python3 -m tests.support.vm.kernels 6.1
