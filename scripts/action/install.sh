#!/usr/bin/env bash
# Install this checkout on a runner, unless the runner has ebpf-egress already.
set -euo pipefail
if command -v ebpf-egress >/dev/null; then exit 0; fi
cd "$(dirname "$0")/../.."
scripts/as-root.sh apt-get update --quiet
scripts/as-root.sh apt-get install --quiet --yes libbpf1 libseccomp2 p11-kit-modules python3-venv
# It belongs to root, so the command cannot change the code that enforces on it.
scripts/as-root.sh /usr/bin/python3 -m venv /opt/ebpf-egress
scripts/as-root.sh /opt/ebpf-egress/bin/pip install --quiet .
scripts/as-root.sh ln -s /opt/ebpf-egress/bin/ebpf-egress /usr/local/bin/
