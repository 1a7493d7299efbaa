#!/usr/bin/env bash
# Install those Debian packages that the given files list, one a line, and that are missing.
set -euo pipefail

wanted=$(sed 's/#.*//' "$@" | xargs -n 1 | sort -u)
if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu. Going on, in the hope that you have the likes of:" $wanted >&2
    exit 0
fi
installed=$(dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u)
missing=$(comm -23 <(echo "$wanted") <(echo "$installed"))
[ -n "$missing" ] || exit 0
[ "$(id -u)" = 0 ] || exec "$(dirname "$0")/as-root.sh" "$0" "$@"

# Servers are wanted only inside the lab, so keep their packages from starting them on this machine.
if [ ! -e /usr/sbin/policy-rc.d ]; then
    trap 'rm /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
fi
echo "Installing" $missing
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 $missing
