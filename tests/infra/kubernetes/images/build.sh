#!/bin/sh
# Build an image for the Kubernetes tests, as localhost/roost:test or localhost/ray:test.
# With a FILE, save it there too.
set -eu

name=${1:?usage: tests/infra/kubernetes/images/build.sh roost|ray [FILE]}
here=$(dirname "$0")
top=$here/../../../..
# The tests' drivers need the minor version of Python that the images have.
minor=$("${PYTHON:-python3}" -c 'import sys; print(sys.version_info.minor)')
export ROOST_BASE_IMAGE="${ROOST_BASE_IMAGE:-python:3.$minor-slim}"

build="docker build --quiet --tag localhost/$name:test --build-arg ROOST_BASE_IMAGE"
if [ "$name" = roost ]; then
    $build --build-arg ROOST_EXTRAS=kubernetes --file "$top/deploy/Dockerfile" "$top"
else
    $build --file "$here/$name.Dockerfile" "$here"
fi
[ -z "${2:-}" ] || docker save --output "$2" "localhost/$name:test"
