"""The version of the files that a cluster keeps in its state directory.

docs/operating/faults.md lists them, under "Formats".
"""

from roost.state_dir.folder import Setting, StateDir
from roost.system.errors import ClusterError

STATE_DIR_FORMAT = 1
FORMAT = Setting("", "format")


def store_format(state_dir: StateDir) -> None:
    state_dir.store(FORMAT, str(STATE_DIR_FORMAT))


def check_format(state_dir: StateDir) -> None:
    """Raise if a newer Roost wrote the state directory. One with no version has format 1.

    An older Roost could take a newer one's instances for gone, or delete its state.
    """
    found = state_dir.stored(FORMAT) or "1"
    if not found.isdecimal():
        raise ClusterError(f"{state_dir.path / FORMAT.file} is damaged: it should hold a number")
    if int(found) > STATE_DIR_FORMAT:
        raise ClusterError(
            f"{state_dir.path} is from a newer Roost (it has format {found}, and this reads up to "
            f"{STATE_DIR_FORMAT}): upgrade Roost to use it"
        )
