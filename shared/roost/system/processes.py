"""Reads a process's start time, which tells it from a later process that reuses its pid."""

from pathlib import Path

import psutil


def start_time_s(pid: int) -> float | None:
    """Return when a process started, as a value to compare and not as a date.

    Returns None if it has ended, even if nobody has collected its exit status yet.
    """
    try:
        process = psutil.Process(pid)
        # A zombie whose other threads are still ending keeps its files and ports until they have.
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return None
        # Linux counts from the boot, whose date moves whenever the clock is set.
        return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)
    except psutil.Error:
        return None


def process_identity(pid: int) -> str:
    """Return a name that no other process on any machine has, or "" if none can be made."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        started_s = start_time_s(pid)
    except OSError:
        return ""
    return "" if started_s is None else f"{boot}/{pid}/{started_s}"
