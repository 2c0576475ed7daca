"""Measures the memory that this machine, its cgroups and single processes use.

The memory monitor and the use meter call it. It only reads, from /proc and /sys where they exist.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

from roost_raylet.machine.cgroups import cgroup_folders, read_numbers, read_text
from roost_raylet.machine.process_table import ProcessTable

_LARGE_BYTES = 512 * 2**20
# For cgroup v2 and v1: the file of the limit, that of the use, and the prefix in `memory.stat`.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class MemoryUsage(NamedTuple):
    """How much memory is in use under one limit."""

    used_bytes: int
    limit_bytes: int


class MemoryReader:
    """Reads the memory use of this machine, and of the cgroups that this process is in."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = [each for each in cgroup_folders(root, "memory") if each.is_dir()]

    def usage(self) -> MemoryUsage:
        """Return the use under the limit that is closest to being reached.

        Cached files do not count, as the kernel drops them when it needs the memory.
        """
        machine = self._machine_usage()
        found = [machine]
        for folder in self._cgroups:
            for limit_file, used_file, prefix in _CGROUP_FILES:
                limit = read_numbers(folder / limit_file)
                if limit and 0 < limit[0] < machine.limit_bytes:
                    counts = _read_counts(folder / "memory.stat")
                    cached_bytes = counts.get(f"{prefix}active_file", 0)
                    cached_bytes += counts.get(f"{prefix}inactive_file", 0)
                    used_bytes = sum(read_numbers(folder / used_file)) - cached_bytes
                    found.append(MemoryUsage(used_bytes, limit[0]))
        return max(found, key=lambda usage: usage.used_bytes / usage.limit_bytes)

    def kernel_kills(self) -> int:
        """Return how many processes the kernel has killed for memory, in this cgroup or else in
        all.
        """
        names = ("memory.events", "memory.oom_control")
        files = [folder / name for folder in self._cgroups[:1] for name in names]
        for counts in map(_read_counts, [*files, self._root / "proc/vmstat"]):
            if "oom_kill" in counts:
                return counts["oom_kill"]
        return 0

    def _machine_usage(self) -> MemoryUsage:
        """Return the whole machine's use. Linux needs no psutil, whose import would delay tasks."""
        kib = _read_counts(self._root / "proc/meminfo")
        if "MemAvailable" in kib:
            return MemoryUsage(
                (kib["MemTotal"] - kib["MemAvailable"]) * 1024, kib["MemTotal"] * 1024
            )
        import psutil

        machine = psutil.virtual_memory()
        return MemoryUsage(machine.total - machine.available, machine.total)


def private_bytes(pids: list[int]) -> list[int]:
    """Return, for each process, the memory that killing it and its descendants would free."""
    import psutil

    table = ProcessTable()
    table.refresh()

    def process_bytes(pid: int) -> int:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            info = process.memory_info()
            # A mapped file or object is not freed, even if no other process has it.
            size: int = info.rss - getattr(info, "shared", 0)
            # Pages that a fork still shares are not freed either, but counting those is slow for a
            # large process.
            return size if size > _LARGE_BYTES else min(size, process.memory_full_info().uss)
        return 0

    return [sum(map(process_bytes, table.tree(pid))) for pid in pids]


def share_of_memory_bytes(pid: int, may_be_forked: bool) -> int:
    """Return a process's own memory, with its part of the pages that it shares with its forks.

    Shared pages are slow to count for a large process, so that is skipped if it has no fork.
    """
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        info = process.memory_info()
        size: int = info.rss - getattr(info, "shared", 0)
        if may_be_forked or size <= _LARGE_BYTES:
            with contextlib.suppress(psutil.AccessDenied):
                size = min(size, getattr(process.memory_full_info(), "pss", size))
        return size
    return 0


def _read_counts(file: Path) -> dict[str, int]:
    """Parse a file whose lines each start with a name and a number."""
    rows = (line.split() for line in read_text(file).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
