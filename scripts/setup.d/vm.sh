#!/bin/sh
# Unpack Debian's 6.1 kernel into .cache/, for the tests that boot it under QEMU. It is not installed.
set -eu
cd "$(dirname "$0")/../.."
[ -d .cache/vm/linux-6.1 ] || apt-cache show linux-image-amd64 >/dev/null 2>&1 || apt-get -qq update
python3 -m tests.support.vm.kernels 6.1
