"""Writes the supervisor's own log, and bounds the size of every service's log file."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path

from roost.local_cluster import log_files
from roost.state_dir.folder import StateDir

MAX_LOG_BYTES = 16 * 2**20
ROTATE_EVERY_S = 30.0


def log(line: str) -> None:
    """Add a dated line to stderr, which is the supervisor's log file."""
    with contextlib.suppress(OSError):  # The disk may be full.
        print(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), line, file=sys.stderr)


def rotate(state_dir: StateDir, max_bytes: int = MAX_LOG_BYTES) -> None:
    """Copy the end of each large log to NAME.log.1, and empty the log.

    Its writer appends, so it need not reopen the file. A copy whose log has gone is deleted.
    """
    for current in log_files.find(state_dir, log_files.CURRENT_SUFFIX):
        with contextlib.suppress(OSError):
            if (size_bytes := current.stat().st_size) > max_bytes:
                # On a full disk the copy fails, and emptying the log matters all the more.
                with contextlib.suppress(OSError):
                    _copy_end(current, size_bytes - max_bytes)
                os.truncate(current, 0)
    for rotated in log_files.find(state_dir, log_files.ROTATED_SUFFIX):
        if not rotated.with_suffix("").exists():
            with contextlib.suppress(OSError):
                rotated.unlink()


def _copy_end(current: Path, offset_bytes: int) -> None:
    """Copy the whole lines that follow the offset."""
    rotated = current.with_suffix(log_files.ROTATED_SUFFIX)
    with current.open("rb") as source, rotated.open("wb") as target:
        source.seek(offset_bytes)
        source.readline()
        shutil.copyfileobj(source, target)
