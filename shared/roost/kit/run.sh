#!/bin/sh
# A kit's `run`. It is `python -m`, with the variables that Roost's processes pass on to a user's.
kit=${0%/*}
if [ "$ROOST_KIT" != "$kit" ]; then
    export ROOST_KIT="$kit" PATH="$kit/bin:$PATH:$kit/lib/bin"
    export PYTHONPATH="$kit/path${PYTHONPATH:+:$PYTHONPATH}"
    # GKE mounts the GPUs' driver here, and leaves it to the image to look for it.
    if [ -d /usr/local/nvidia ]; then
        export PATH="$PATH:/usr/local/nvidia/bin"
        export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64"
    fi
fi
read -r python <"$kit/python-path"
exec "$python" -P -m "$@"
