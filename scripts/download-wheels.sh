#!/bin/sh
# Fill a folder with all that the image installs, to build it where there is no package index.
# The wheels suit the Python that runs this, so it must be the base image's minor version.
# Any further arguments go to pip, for the packages of an extra.
set -eu

folder=${1:?usage: scripts/download-wheels.sh FOLDER [REQUIREMENT...]}
shift
top=$(dirname "$0")/..
"${PYTHON:-python3}" -m pip download --quiet --disable-pip-version-check --dest "$folder" \
    -r "$top/requirements.lock" -c "$top/requirements-dev.lock" \
    docker "$@"
