#!/bin/sh
# Puts etcd, CoreDNS and the Kubernetes programs into .cache/kubernetes/bin. None of them is started here.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/kubernetes
packages="kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The Kubernetes tests take their programs from conda-forge: put micromamba, mamba or conda on PATH." >&2
    exit 1
}
rm -rf "$prefix"
# shellcheck disable=SC2086
"$installer" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge $packages
echo "$packages" >"$prefix/installed"
