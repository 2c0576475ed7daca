#!/bin/sh
# Put what tests/infra/kubernetes runs, some 700 MB from conda-forge, in .tools/kubernetes/bin.
set -eu

packages="etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-helm=4.2.0"
prefix=$PWD/.tools/kubernetes
log=.tools/kubernetes.log

[ "$(cat "$prefix/.installed" 2>/dev/null)" = "$packages" ] && exit
if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Kubernetes comes from conda-forge: put micromamba, mamba or conda on PATH." >&2
    exit 1
fi
mkdir -p .tools
rm -rf "$prefix"
echo "Installing Kubernetes and Helm"
# shellcheck disable=SC2086
if ! "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge $packages \
    </dev/null >"$log" 2>&1; then
    echo "Could not install $packages (see $log)." >&2
    exit 1
fi
echo "$packages" >"$prefix/.installed"
