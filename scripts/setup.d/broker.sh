#!/bin/sh
# The broker's tests drive Node, npm and Java. Debian's packages clash with other builds, so keep any that is here.
set -eu
wanted=$(mktemp)
trap 'rm "$wanted"' EXIT
command -v npm >/dev/null || echo nodejs npm >>"$wanted"
command -v javac >/dev/null || echo default-jdk-headless >>"$wanted"
[ ! -s "$wanted" ] || "$(dirname "$0")/../setup-packages.sh" "$wanted"
