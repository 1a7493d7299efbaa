#!/usr/bin/env bash
# Make the virtual environment $VENV, holding the build requirements, so that it can recompile the BPF programs.
set -euo pipefail

if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "ebpf-egress needs Python 3.11 or later; name one with: make PYTHON=python3.11" >&2
    exit 1
fi
[ -x "$VENV/bin/pip" ] || "$PYTHON" -m venv "$VENV"
mapfile -t requirements < <("$PYTHON" -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")')
"$VENV/bin/pip" install --quiet --disable-pip-version-check editables "${requirements[@]}"
