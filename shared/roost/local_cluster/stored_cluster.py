"""The files from which `roost up` resumes a cluster whose processes have gone, as after a stop.

The supervisor writes them, and only `roost down` deletes them.
"""

import contextlib
import os
from pathlib import Path

from roost.state_dir.folder import CLUSTER_ID, Setting, StateDir

# Stored once `up` has succeeded, so it also marks a cluster that is there to be resumed.
HEAD_PORT = Setting("", "head-port")
# The --host of the last start.
HEAD_HOST = Setting("", "head-host")
# The settings and data of the Redis that the supervisor runs. Absent with an outside Redis.
REDIS_FOLDER = "redis-data"
# The certificate and key that were generated for the cluster.
TLS_FOLDER = "tls-generated"


def exists(state_dir: StateDir) -> bool:
    """True if `roost up` started a cluster there and it was not deleted. It may or may not run."""
    return bool(
        state_dir.stored(HEAD_PORT)
        and state_dir.stored(CLUSTER_ID)
        and state_dir.spec_file.exists()
    )


def flush(state_dir: StateDir) -> None:
    """Sync the state directory's own files to disk.

    Redis syncs the cluster's log, but after a power cut that is found only through these files.
    """
    for path in (*filter(Path.is_file, state_dir.path.iterdir()), state_dir.path):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
