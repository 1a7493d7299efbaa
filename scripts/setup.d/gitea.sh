#!/bin/sh
# Put Gitea into .cache/gitea/bin. The tests of the git matcher push to it.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/gitea
packages="gitea"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
echo "Fetching from conda-forge: $packages"
rm -rf "$prefix"
python3 scripts/fetch_conda.py "$prefix" "$packages"
echo "$packages" >"$prefix/installed"
