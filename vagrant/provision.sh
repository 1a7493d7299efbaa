#!/usr/bin/env bash
# Install this checkout as a systemd service on a Debian node, with Podman's hook. Run it again to upgrade.
# Given a wheel, it installs that instead of building one.
set -euo pipefail

package=$(realpath -e "${1:-$(dirname "$0")/..}")
cd "$(dirname "$0")/.."
[ "$(id -u)" = 0 ] || { echo "provision.sh installs a service: run it with sudo" >&2; exit 1; }

scripts/setup-packages.sh scripts/packages/base.txt vagrant/packages.txt
[ -x /opt/ebpf-egress/bin/pip ] || /usr/bin/python3 -m venv /opt/ebpf-egress
pip=(/opt/ebpf-egress/bin/pip install --quiet --disable-pip-version-check)
"${pip[@]}" "$package"
[ -d "$package" ] || "${pip[@]}" --force-reinstall --no-deps "$package" # pip skips a wheel of the same version
ln -sf /opt/ebpf-egress/bin/ebpf-egress /usr/local/bin/ebpf-egress

install -d /etc/ebpf-egress/contracts
install -d -m 700 /etc/ebpf-egress/credentials
install -m 644 configs/systemd/ebpf-egress.service /etc/systemd/system/
install -D -m 644 -t /usr/share/containers/oci/hooks.d configs/podman/ebpf-egress.json

systemctl daemon-reload
systemctl enable --quiet ebpf-egress
systemctl restart ebpf-egress
ebpf-egress doctor
