#!/bin/sh
# Put the Node clients that the tests drive into .cache/clients: an agent's CLI and a model's SDK.
set -eu
cd "$(dirname "$0")/../.."
prefix=$PWD/.cache/clients
packages="@anthropic-ai/claude-code@2.1.358 @anthropic-ai/sdk@1.25.0"

[ "$(cat "$prefix/installed" 2>/dev/null)" = "$packages" ] && exit 0
echo "Fetching from npm: $packages"
rm -rf "$prefix"
mkdir -p "$prefix"
# shellcheck disable=SC2086
npm install --prefix "$prefix" --silent --no-audit --no-fund --ignore-scripts $packages
# The CLI's own script puts the program for this machine in place.
node "$prefix/node_modules/@anthropic-ai/claude-code/install.cjs"
echo "$packages" >"$prefix/installed"
