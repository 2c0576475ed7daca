"""Killing a worker before the kernel would, as the kernel might choose the raylet itself."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import structlog

from roost.internal.causes_pb2 import Cause, MemoryShortage
from roost_raylet.machine.detect import cgroup_folders, read_numbers, read_text
from roost_raylet.machine.limits import THRESHOLD, memory_threshold

_CHECK_EVERY_S = 0.2
# Workers that hold less than this share of what may be used are not the cause.
_LEAST_CAUSE = 0.1
# Unless they hold half of what is used, they get this long, for a raylet beside them to go first.
_OTHERS_FIRST_S = 1.0
# A worker is worth killing if it holds this share of what the largest one does.
_LEAST_GAIN = 0.25
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _CALM_S = 0.5, 16.0, 60.0
_KERNEL_KILL_SEEN_FOR_S = 2.0
_MIB = 2**20
_LARGE_BYTES = 512 * _MIB

log = structlog.get_logger()


class Stake(IntEnum):
    """What is lost with a worker. The least goes first."""

    NOTHING = 0
    RETRIED_TASK = 1
    # It waits for other tasks, and starts them all again when it is retried.
    BLOCKED_TASK = 2
    UNRETRIED_TASK = 3
    ACTOR = 4


class Usage(NamedTuple):
    used_bytes: int
    limit_bytes: int


class Shortage(NamedTuple):
    """Why a worker was killed."""

    cause: Cause
    # How long its task waits to run again. None if no other task will free memory by ending.
    pause_s: float | None


class Killable(Protocol):
    @property
    def pid(self) -> int: ...

    def stake(self) -> tuple[Stake, float]:
        """With the time at which its work began."""

    def kill_for(self, shortage: Shortage) -> None: ...


K = TypeVar("K", bound=Killable)


class Memory:
    """Of this machine, and of the cgroups that this process is in."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cgroups = [each for each in cgroup_folders(root, "memory") if each.is_dir()]

    def usage(self) -> Usage:
        """Under whichever limit is nearest. Cached files do not count, as they give way."""
        found = [machine := self._machine()]
        for folder in self._cgroups:
            for limit_file, used_file, prefix in (
                ("memory.max", "memory.current", ""),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            ):
                limit = read_numbers(folder / limit_file)
                if limit and 0 < limit[0] < machine.limit_bytes:
                    counts = _counts(folder / "memory.stat")
                    cached = sum(counts.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    found.append(Usage(sum(read_numbers(folder / used_file)) - cached, limit[0]))
        return max(found, key=lambda usage: usage.used_bytes / usage.limit_bytes)

    def kernel_kills(self) -> int:
        """How many processes the kernel has killed for memory, in the nearest group that counts."""
        names = ("memory.events", "memory.oom_control")
        files = [folder / name for folder in self._cgroups[:1] for name in names]
        for counts in map(_counts, [*files, self._root / "proc/vmstat"]):
            if "oom_kill" in counts:
                return counts["oom_kill"]
        return 0

    def _machine(self) -> Usage:
        """Where it can, it does without psutil, whose import would delay the first tasks."""
        if "MemAvailable" in (kib := _counts(self._root / "proc/meminfo")):
            return Usage((kib["MemTotal"] - kib["MemAvailable"]) * 1024, kib["MemTotal"] * 1024)
        import psutil

        machine = psutil.virtual_memory()
        return Usage(machine.total - machine.available, machine.total)


class Monitor:
    def __init__(self, workers: Callable[[], Collection[Killable]], memory: Memory) -> None:
        self._workers = workers
        self._memory = memory
        self._threshold = memory_threshold()
        self._kernel_kills = deque(
            [memory.kernel_kills()], maxlen=round(_KERNEL_KILL_SEEN_FOR_S / _CHECK_EVERY_S)
        )
        self._short_since_s: float | None = None
        self._victim: Killable | None = None
        self._killed_at_s, self._pause_s = 0.0, 0.0

    def kernel_has_just_killed(self) -> bool:
        return self._memory.kernel_kills() > self._kernel_kills[0]

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._kernel_kills.append(self._memory.kernel_kills())
            # The last victim's memory is not free until it has gone.
            if self._threshold < 1 and self._workers() and self._victim not in self._workers():
                await self.check()

    async def check(self) -> None:
        self._victim, usage = None, self._memory.usage()
        if usage.used_bytes <= (allowed_bytes := self._threshold * usage.limit_bytes):
            self._short_since_s = None
            return
        self._short_since_s = self._short_since_s or time.monotonic()
        workers = [worker for worker in self._workers() if worker.pid]
        sizes = await asyncio.to_thread(private_bytes, [worker.pid for worker in workers])
        held = {w: size for w, size in zip(workers, sizes, strict=True) if w in self._workers()}
        total_bytes, short_s = sum(held.values()), time.monotonic() - self._short_since_s
        if total_bytes >= _LEAST_CAUSE * allowed_bytes and (
            2 * total_bytes >= usage.used_bytes or short_s >= _OTHERS_FIRST_S
        ):
            self._kill(held, usage)

    def _kill(self, held: Mapping[Killable, int], usage: Usage) -> None:
        victim, others_run = choose_victim(held)
        calm = time.monotonic() - self._killed_at_s > _CALM_S
        self._pause_s = _FIRST_PAUSE_S if calm else min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._victim, self._killed_at_s, self._short_since_s = victim, time.monotonic(), None
        figures = MemoryShortage(
            worker_mib=held[victim] // _MIB,
            used_mib=usage.used_bytes // _MIB,
            limit_mib=usage.limit_bytes // _MIB,
            threshold=self._threshold,
            variable=THRESHOLD,
        )
        cause = Cause(code=Cause.KILLED_FOR_MEMORY, memory=figures)
        log.warning("killed a worker for lack of memory", pid=victim.pid, bytes=held[victim])
        victim.kill_for(Shortage(cause, self._pause_s if others_run else None))


def choose_victim(held: Mapping[K, int]) -> tuple[K, bool]:
    """Of those that hold much, the one with the least at stake, and then the youngest.

    Also says whether another of them runs a task, whose end would make room.
    """
    least_bytes = _LEAST_GAIN * max(held.values())
    stakes = {worker: worker.stake() for worker, size in held.items() if size >= least_bytes}
    victim = min(stakes, key=lambda worker: (stakes[worker][0], -stakes[worker][1]))
    del stakes[victim]
    running = (Stake.RETRIED_TASK, Stake.UNRETRIED_TASK)
    return victim, any(stake in running for stake, _ in stakes.values())


def private_bytes(pids: list[int]) -> list[int]:
    """For each process, what its end and that of its descendants would free."""
    import psutil

    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)

    def of_one(pid: int) -> int:
        with contextlib.suppress(psutil.Error):
            info = (process := psutil.Process(pid)).memory_info()
            # A mapped file or object is not freed, even if no other process has it.
            size: int = info.rss - getattr(info, "shared", 0)
            # Nor is what a fork still shares, but counting that is slow for a large process.
            return size if size > _LARGE_BYTES else min(size, process.memory_full_info().uss)
        return 0

    def of_family(pid: int) -> int:
        family = [pid]
        for member in family:
            family += children.pop(member, ())
        return sum(map(of_one, family))

    return list(map(of_family, pids))


def _counts(file: Path) -> dict[str, int]:
    rows = (line.split() for line in read_text(file).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
