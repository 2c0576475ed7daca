#!/bin/sh
# Install Chromium for tests/browser where that needs no password. Without it, those tests skip.
# The Makefile runs this, with .venv/bin first on PATH.
set -eu

found() {
    python -c 'from tests.browser.chromium import find_chromium; exit(not find_chromium())'
}

# Ubuntu's package of that name only installs a snap.
from_debian() {
    grep -qx ID=debian /etc/os-release && sh scripts/apt-get.sh install -y chromium
}

found && exit
mkdir -p .tools
echo "Installing Chromium"
from_debian >>.tools/chromium.log 2>&1 && found && exit
echo "Could not install Chromium (see .tools/chromium.log). Put it on PATH for tests/browser." >&2
