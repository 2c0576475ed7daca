#!/bin/sh
# Make .tools/lowest or .tools/newest, with Roost, its extras and pytest, for `make test-versions`.
# Only wheels are installed, as on a node. The Makefile runs this, with .venv first on PATH.
set -eu

folder=.tools/${1:?usage: scripts/install-versions.sh lowest|newest}
pytest=$(grep -E '^pytest(-asyncio|-timeout|-xdist)?==' requirements-dev.lock)

if [ "$1" = lowest ]; then
    # Old releases have wheels only for old Pythons, so this takes the one that .venv has.
    python=.venv/bin/python
    versions="--resolution lowest-direct"
else
    python=${NEWEST_PYTHON:-}
    versions="-c requirements-dev.lock"
fi
if [ -z "$python" ]; then
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Install micromamba, or name a Python: make test-newest PYTHON=python$NEWEST" >&2
        exit 1
    fi
    python=$PWD/.tools/python$NEWEST/bin/python
    [ -x "$python" ] || "$conda" create -q -y -p "${python%/bin/python}" --override-channels \
        -c conda-forge "python=$NEWEST" </dev/null >/dev/null
fi

uv venv --quiet --clear --no-python-downloads --python "$python" "$folder"
install="uv pip install --quiet --python $folder"
$install --only-binary :all: $versions -r pyproject.toml $pytest \
    --extra aws --extra docker --extra gcp --extra kubernetes --extra serve
$install --no-deps -e .
ln -s "$(python -c 'from roost_supervisor.redis_server import find_program as f; print(f())')" \
    "$folder/bin/redis-server"
