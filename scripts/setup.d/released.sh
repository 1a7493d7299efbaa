#!/bin/sh
# Installs the released commit into .cache/released, for the compatibility suite in tests/system/compat.
set -eu
cd "$(dirname "$0")/../.."
commit=70591caf4480aac71ef703ee4a06fb836bad5583
checkout=$(pwd -P)
mkdir -p .cache
prefix=$(cd .cache && pwd -P)/released
# A virtual environment stops working when it is moved, so the stamp names its folder.
stamp="$commit $prefix"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$stamp" ] && [ -x "$prefix/venv/bin/python" ] && exit 0

# Under sudo the checkout belongs to another user. Older versions of git take safe.directory only from a file.
trust=$(mktemp)
trap 'rm "$trust"' EXIT
git config --file "$trust" safe.directory "$checkout"
export GIT_CONFIG_GLOBAL="$trust"
git cat-file -e "$commit^{commit}" || {
    echo "The compatibility suite installs commit $commit, which is not in this checkout's history." >&2
    echo "In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
}

rm -rf "$prefix"
mkdir -p "$prefix/source"
git archive "$commit" | tar -x -C "$prefix/source"
# The checkout's environment builds the wheel, because it already has the compiler for the BPF programs.
pip="python3 -m pip --quiet --disable-pip-version-check"
$pip wheel --no-deps --no-build-isolation --wheel-dir "$prefix" "$prefix/source"
python3 -m venv --without-pip "$prefix/venv"
$pip --python "$prefix/venv/bin/python" install "$prefix"/*.whl
echo "$stamp" >"$prefix/installed"
