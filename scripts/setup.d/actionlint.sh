#!/bin/sh
# Put actionlint into .cache/actionlint/bin. A test checks action.yml with it.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/actionlint
packages="actionlint"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
echo "Fetching from conda-forge: $packages"
rm -rf "$prefix"
python3 scripts/fetch_conda.py "$prefix" "$packages"
echo "$packages" >"$prefix/installed"
