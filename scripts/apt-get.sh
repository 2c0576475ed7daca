#!/bin/sh
# apt-get with fresh package lists, as root. It fails rather than ask for a password.
set -eu

if [ "$(id -u)" = 0 ]; then as_root=; else as_root="sudo -n"; fi
$as_root apt-get -qq update
$as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq --no-install-recommends "$@" </dev/null
