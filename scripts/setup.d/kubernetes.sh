#!/bin/sh
# Put etcd, CoreDNS, Helm and the Kubernetes programs into .cache/kubernetes/bin. None of them is started here.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/kubernetes
packages="kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm etcd coredns"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
echo "Fetching from conda-forge: $packages"
rm -rf "$prefix"
# shellcheck disable=SC2086
python3 scripts/fetch_conda.py "$prefix" $packages
echo "$packages" >"$prefix/installed"
