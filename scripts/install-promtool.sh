#!/bin/sh
# Put Prometheus' promtool in .venv/bin, for tests/infra/prometheus. conda-forge's build lacks it.
# The Makefile runs this, with .venv/bin first on PATH.
set -eu

top=$PWD
folder=.tools/promtool

# The package is only unpacked, since installing it would start a server.
from_package() {
    (cd "$folder" && sh "$top/scripts/apt-get.sh" download "$1") &&
        dpkg-deb -x "$folder/$1"_*.deb "$folder" &&
        cp "$folder/usr/bin/promtool" .venv/bin/
}

command -v promtool >/dev/null && exit
mkdir -p "$folder"
trap 'rm -rf "$folder"' EXIT
echo "Installing promtool"
# Up to Debian 12, it is in the server's package.
for package in promtool prometheus; do
    from_package $package >>.tools/promtool.log 2>&1 && exit
done
echo "Could not install promtool (see .tools/promtool.log). Put it on PATH." >&2
exit 1
