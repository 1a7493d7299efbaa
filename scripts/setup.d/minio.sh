#!/bin/sh
# Put MinIO into .cache/minio/bin. The credential tests use it to verify SigV4 signatures.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/minio
packages="minio-server"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
echo "Fetching from conda-forge: $packages"
rm -rf "$prefix"
python3 scripts/fetch_conda.py "$prefix" "$packages"
echo "$packages" >"$prefix/installed"
