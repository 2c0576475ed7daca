"""A cluster from `roost up` outlasts its processes: only `roost down` deletes its state."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from roost.core.model.errors import InvalidInput, Refused
from roost.state_dir.folder import CLUSTER_ID, Setting, StateDir
from roost.system.errors import ClusterError

if TYPE_CHECKING:
    from roost.core.model.spec import ClusterSpec

# Stored once `up` has succeeded, so it also marks a cluster that is there to be resumed.
HEAD_PORT = Setting("", "head-port")


def keep(state_dir: StateDir, head_port: str) -> None:
    state_dir.store(HEAD_PORT, head_port)
    flush(state_dir)


def flush(state_dir: StateDir) -> None:
    """Redis syncs the log to disk, but after a power cut it is found only through these files."""
    for path in (*filter(Path.is_file, state_dir.path.iterdir()), state_dir.path):
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def exists(state_dir: StateDir) -> bool:
    return bool(
        state_dir.stored(HEAD_PORT)
        and state_dir.stored(CLUSTER_ID)
        and state_dir.spec_file.exists()
    )


def check_resumes(state_dir: StateDir, spec: "ClusterSpec", delete_with: str) -> None:
    """Starting another cluster in its place would lose its log, and any instances it has."""
    from roost.core.decide.calls import changed_spec
    from roost.state_dir.first_spec import first_spec

    earlier = first_spec(state_dir)
    or_afresh = f"or delete the cluster first, with `{delete_with}`"
    if (earlier.name, earlier.provider) != (spec.name, spec.provider):
        raise ClusterError(
            f"{state_dir.path} holds the stopped cluster {earlier.name} "
            f"(provider {earlier.provider}), "
            f"and the file describes {spec.name} (provider {spec.provider}): resume it with its "
            f"own file, {or_afresh}"
        )
    # The GCS would refuse the file only once it runs, and stopping then would fail what had begun.
    try:
        changed_spec(earlier, spec)
    except (Refused, InvalidInput) as refusal:
        raise InvalidInput(
            f"cannot resume the cluster {earlier.name}: {refusal}. Undo that change, {or_afresh}"
        ) from None
