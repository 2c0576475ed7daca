"""Names and finds the services' log files in a state directory.

The supervisor rotates them, and `roost up` deletes an earlier cluster's.
"""

from pathlib import Path

from roost.state_dir.folder import StateDir

LOGS_FOLDER = "logs"
CURRENT_SUFFIX = ".log"
ROTATED_SUFFIX = ".log.1"
# Only these are Roost's: a state directory may be a folder that already had the user's logs in it.
_NAME_PATTERNS = ("supervisor", "redis", "gcs-[0-9]", "head", "autoscaler", "dashboard", "node-*")


def path_of(state_dir: StateDir, name: str) -> Path:
    """Return the file that the named process logs to, and make its folder if need be."""
    return state_dir.folder(LOGS_FOLDER) / f"{name}{CURRENT_SUFFIX}"


def find(state_dir: StateDir, suffix: str) -> list[Path]:
    """Return the services' logs that have this suffix."""
    folder = state_dir.path / LOGS_FOLDER
    return [log for pattern in _NAME_PATTERNS for log in folder.glob(pattern + suffix)]
