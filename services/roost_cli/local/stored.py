"""A cluster from `roost up` outlasts its processes: only `roost down` deletes its state."""

import contextlib
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from roost.bus.errors import ClusterError
from roost.bus.home import CLUSTER_ID, Home, Setting
from roost.core.errors import InvalidInput, Refused

if TYPE_CHECKING:
    from roost.core.spec import ClusterSpec

# Stored once `up` has succeeded, so it also marks a cluster that is there to be resumed.
HEAD_PORT = Setting("", "head-port")


def keep(home: Home, head_port: str) -> None:
    home.store(HEAD_PORT, head_port)
    flush(home)


def flush(home: Home) -> None:
    """Redis syncs the log to disk, but after a power cut it is found only through these files."""
    for path in (*filter(Path.is_file, home.path.iterdir()), home.path):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def exists(home: Home) -> bool:
    return bool(home.stored(HEAD_PORT) and home.stored(CLUSTER_ID) and home.spec_file.exists())


def check_resumes(home: Home, spec: "ClusterSpec") -> None:
    """Starting another cluster in its place would lose its log, and any instances it has."""
    from roost.bus.first_spec import first_spec
    from roost.core.decide.calls import changed_spec

    earlier = first_spec(home)
    if (earlier.name, earlier.provider) != (spec.name, spec.provider):
        raise ClusterError(
            f"{home.path} holds the stopped cluster {earlier.name} (provider {earlier.provider}): "
            "resume it with `roost up` and its own file, or delete it with `roost down`"
        )
    # The GCS would refuse the file only once it runs, and stopping then would fail what had begun.
    try:
        changed_spec(earlier, spec)
    except (Refused, InvalidInput) as refusal:
        raise InvalidInput(f"cannot resume the cluster {earlier.name}: {refusal}") from None


def free_port(host: str, preferred: int = 0) -> int:
    """Whoever knew a resumed cluster's port finds it there again, unless it has been taken."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, preferred))
            return int(probe.getsockname()[1])
    except (OSError, TypeError) as error:
        if preferred:
            return free_port(host)
        raise ClusterError(f"cannot listen on {host}: {error}") from None
