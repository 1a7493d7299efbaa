#!/usr/bin/env bash
# Run a command as root with the caller's variables. They are named one by one, because sudo-rs ignores -E.
set -euo pipefail
[ "$(id -u)" != 0 ] || exec "$@"
exec sudo --preserve-env="$(compgen -e | paste -sd,)" "$@"
