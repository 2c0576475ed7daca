"""Kills a worker when memory runs short, before the kernel would, as that might pick the raylet.

The worker pool runs one monitor, which polls the memory of the machine and its cgroups. The lease
of the killed worker decides whether its task runs again.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from enum import IntEnum
from typing import NamedTuple, NoReturn, Protocol, TypeVar

import structlog

from roost.internal.causes_pb2 import Cause, MemoryShortage
from roost_raylet.machine.limits import MEMORY_THRESHOLD_VARIABLE, memory_threshold
from roost_raylet.machine.memory import MemoryReader, MemoryUsage, private_bytes

_CHECK_EVERY_S = 0.2
# Workers that together use less than this share of the allowed memory are not to blame.
_MIN_SHARE_TO_BLAME = 0.1
# If they use less than half of the memory in use, the kill waits this long. Another raylet on the
# machine, whose workers use more, can then act first.
_KILL_DELAY_S = 1.0
# A worker is worth killing only if it uses this share of what the largest one does.
_MIN_SHARE_OF_LARGEST = 0.25
# A killed task's pause doubles with each kill, and starts over after a time with none.
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 16.0
_PAUSE_RESET_AFTER_S = 60.0
_KERNEL_KILL_SEEN_FOR_S = 2.0
_MIB = 2**20

log = structlog.get_logger()


class KillCost(IntEnum):
    """What is lost if a worker is killed. The lowest cost goes first."""

    NOTHING = 0
    RETRIED_TASK = 1
    # A task that waits for other tasks submits them all again when it is retried.
    BLOCKED_TASK = 2
    UNRETRIED_TASK = 3
    ACTOR = 4


class MemoryKill(NamedTuple):
    """Why a worker was killed for memory, and when its task may run again."""

    cause: Cause
    # How long its task waits to run again. None if no other task will free memory by ending.
    pause_s: float | None


class Killable(Protocol):
    """What the monitor needs of a worker."""

    @property
    def pid(self) -> int: ...

    def kill_cost(self) -> tuple[KillCost, float]:
        """Return what its death would cost, and the monotonic time at which its work began."""

    def kill_for_memory(self, memory_kill: MemoryKill) -> None: ...


K = TypeVar("K", bound=Killable)


class MemoryMonitor:
    """Watches memory, and kills one worker at a time while use is above the threshold."""

    def __init__(self, workers: Callable[[], Collection[Killable]], memory: MemoryReader) -> None:
        self._workers = workers
        self._memory = memory
        self._threshold = memory_threshold()
        # The kernel's count of kills at each recent check, oldest first.
        self._kernel_kills = deque(
            [memory.kernel_kills()], maxlen=round(_KERNEL_KILL_SEEN_FOR_S / _CHECK_EVERY_S)
        )
        self._short_since_s: float | None = None
        self._victim: Killable | None = None
        self._killed_at_s = 0.0
        self._pause_s = 0.0

    def kernel_has_just_killed(self) -> bool:
        """True if the kernel has killed a process for memory in the last seconds."""
        return self._memory.kernel_kills() > self._kernel_kills[0]

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            self._kernel_kills.append(self._memory.kernel_kills())
            # The last victim's memory is not free until it has gone.
            if self._threshold < 1 and self._workers() and self._victim not in self._workers():
                await self.check()

    async def check(self) -> None:
        """Kill a worker if memory is short and this node's workers are to blame."""
        self._victim = None
        usage = self._memory.usage()
        allowed_bytes = self._threshold * usage.limit_bytes
        if usage.used_bytes <= allowed_bytes:
            self._short_since_s = None
            return
        if self._short_since_s is None:
            self._short_since_s = time.monotonic()
        workers = [worker for worker in self._workers() if worker.pid]
        sizes = await asyncio.to_thread(private_bytes, [worker.pid for worker in workers])
        # A worker may have exited while the thread measured.
        alive = self._workers()
        used_bytes = {
            worker: size for worker, size in zip(workers, sizes, strict=True) if worker in alive
        }
        total_bytes = sum(used_bytes.values())
        if total_bytes < _MIN_SHARE_TO_BLAME * allowed_bytes:
            return
        is_main_cause = 2 * total_bytes >= usage.used_bytes
        if is_main_cause or time.monotonic() - self._short_since_s >= _KILL_DELAY_S:
            self._kill(used_bytes, usage)

    def _kill(self, used_bytes: Mapping[Killable, int], usage: MemoryUsage) -> None:
        """Kill the chosen worker, and give it the figures for its cause and its task's pause."""
        victim, others_run = choose_victim(used_bytes)
        if time.monotonic() - self._killed_at_s > _PAUSE_RESET_AFTER_S:
            self._pause_s = _FIRST_PAUSE_S
        else:
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._victim = victim
        self._killed_at_s = time.monotonic()
        self._short_since_s = None
        figures = MemoryShortage(
            worker_mib=used_bytes[victim] // _MIB,
            used_mib=usage.used_bytes // _MIB,
            limit_mib=usage.limit_bytes // _MIB,
            threshold=self._threshold,
            variable=MEMORY_THRESHOLD_VARIABLE,
        )
        cause = Cause(code=Cause.KILLED_FOR_MEMORY, memory=figures)
        log.warning("killed a worker for lack of memory", pid=victim.pid, bytes=used_bytes[victim])
        victim.kill_for_memory(MemoryKill(cause, self._pause_s if others_run else None))


def choose_victim(used_bytes: Mapping[K, int]) -> tuple[K, bool]:
    """Choose the worker to kill: of the large ones, the cheapest to lose, and then the youngest.

    Also returns whether another large one runs a task, whose end would free memory.
    """
    least_bytes = _MIN_SHARE_OF_LARGEST * max(used_bytes.values())
    costs = {
        worker: worker.kill_cost() for worker, size in used_bytes.items() if size >= least_bytes
    }

    def cheapest_then_youngest(worker: K) -> tuple[KillCost, float]:
        cost, began_s = costs[worker]
        return cost, -began_s

    victim = min(costs, key=cheapest_then_youngest)
    del costs[victim]
    running = (KillCost.RETRIED_TASK, KillCost.UNRETRIED_TASK)
    return victim, any(cost in running for cost, _ in costs.values())
