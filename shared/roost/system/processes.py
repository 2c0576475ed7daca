"""A pid alone could by now be someone else's, so a start time goes with it."""

import psutil


def start_time_s(pid: int) -> float | None:
    """None for a process that has ended, even if nobody has collected its status yet."""
    try:
        process = psutil.Process(pid)
        # A zombie whose other threads are still ending keeps its files and ports until they have.
        if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
            return None
        # Linux counts from the boot, whose date moves whenever the clock is set.
        return round(process.create_time() - (psutil.boot_time() if psutil.LINUX else 0), 2)
    except psutil.Error:
        return None
