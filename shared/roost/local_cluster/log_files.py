"""The services' log files in a home, and the bound on their size."""

import contextlib
import os
import shutil
from pathlib import Path

from roost.local_cluster.services import LOGS
from roost.state_dir.folder import StateDir

MAX_LOG_BYTES = 16 * 2**20
ROTATE_EVERY_S = 30.0
# A home may be a folder that already had logs of the user's in it.
_OWN = ("supervisor", "redis", "gcs-[0-9]", "head", "autoscaler", "node-*")


def remove(state_dir: StateDir) -> None:
    for log in (*_find(state_dir, ".log"), *_find(state_dir, ".log.1")):
        log.unlink(missing_ok=True)


def rotate(state_dir: StateDir, max_bytes: int = MAX_LOG_BYTES) -> None:
    """Move each large log's end to NAME.log.1. Its writer appends, so it need not be told."""
    for log in _find(state_dir, ".log"):
        with contextlib.suppress(OSError):
            if (size_bytes := log.stat().st_size) > max_bytes:
                # On a full disk the copy fails, and emptying the log matters all the more.
                with contextlib.suppress(OSError):
                    _copy_from(log, size_bytes - max_bytes)
                os.truncate(log, 0)
    for older in _find(state_dir, ".log.1"):
        if not older.with_suffix("").exists():
            with contextlib.suppress(OSError):
                older.unlink()


def _copy_from(log: Path, offset_bytes: int) -> None:
    with log.open("rb") as source, log.with_suffix(".log.1").open("wb") as older:
        source.seek(offset_bytes)
        source.readline()
        shutil.copyfileobj(source, older)


def _find(state_dir: StateDir, suffix: str) -> list[Path]:
    return [log for name in _OWN for log in (state_dir.path / LOGS).glob(name + suffix)]
