"""Stores the records of this home's tasks in Redis: each second, and at once if the GCS asks.

A home knows only that a task was pushed, so the writer first asks the hosts which have begun.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

import structlog

from roost.protocol import NodeRef, ObjectId
from roost.system.concurrency import wait_for_event
from roost.system.errors import ClusterError
from roost.task_records.rows import TaskBatch
from roost_raylet.background import Background
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.reasons.locating import WaitLocator, reason_on_host

WriteBatch = Callable[[TaskBatch], Awaitable[None]]

_PAUSE_S, _MAX_PAUSE_S = 1.0, 10.0
# With thousands of leases, batches are spaced so as to take about a fiftieth of the raylet's time.
_PAUSE_PER_COST = 50
# Roughly what a question to a host costs both ends.
_QUESTION_COST_S = 0.0002
_HOSTS_TIMEOUT_S = 1.0
MAX_WAITING_ROWS = 1000
# An actor's calls are looked at from the oldest, up to this many.
_MAX_CALLS_SURVEYED = 2000

log = structlog.get_logger()


@dataclass(slots=True)
class _Grant:
    """A lease or an actor to which this home has pushed tasks."""

    host: NodeRef
    key: tuple[str, int]
    # The queue's own table of those tasks, oldest first.
    pushed: dict[ObjectId, PendingTask]
    # What its host has answered: how many of them ran, and in which process.
    running: int = 0
    pid: int = 0

    def oldest(self) -> list[PendingTask]:
        push = self.host, self.key[1]
        oldest = islice(self.pushed.values(), _MAX_CALLS_SURVEYED)
        return [pending for pending in oldest if pending.push == push]


class TaskWriter:
    """Takes batches from the `TaskRecords`, and stores them in order."""

    def __init__(
        self, tasks: Tasks, locator: WaitLocator, write: WriteBatch, background: Background
    ) -> None:
        self._tasks, self._records = tasks, tasks.records
        self._locator = locator
        self._write = write
        self._background = background
        # While Redis is away no more are taken, and the records drop their oldest rows.
        self._unstored: deque[TaskBatch] = deque()
        self._storing = asyncio.Lock()
        self._is_due = asyncio.Event()
        self._cost_s = 0.0
        self._read_date()

    @property
    def has_unstored(self) -> bool:
        return bool(self._unstored) or self._records.has_unstored

    def store_soon(self) -> None:
        self._is_due.set()

    async def run(self, on_stored: Callable[[], None]) -> NoReturn:
        """Store batches for ever, and call `on_stored` after those that `store_soon` asked for."""
        while True:
            pause_s = min(max(_PAUSE_PER_COST * self._cost_s, _PAUSE_S), _MAX_PAUSE_S)
            await wait_for_event(self._is_due, _PAUSE_S if self._records.is_leaving else pause_s)
            was_asked = self._is_due.is_set()
            self._is_due.clear()
            await self.store()
            if was_asked:
                on_stored()

    async def store(self, asks_hosts: bool = True) -> None:
        """Store all that has happened so far. If Redis is away, a later call does."""
        async with self._storing:
            self._cost_s = 0.0
            try:
                await self._write_unstored()
                grants = list(self._grants())
                if asks_hosts:
                    await self._survey(grants)
                self._take(grants)
                await self._write_unstored()
            except ClusterError:
                return
            except Exception:
                # A fault here loses only records, and must not stop the node.
                log.exception("cannot store the records of tasks")

    async def _write_unstored(self) -> None:
        while self._unstored:
            await self._write(self._unstored[0])
            self._unstored.popleft()

    def _read_date(self) -> None:
        """Follow the wall clock. A small change is left, or every row would seem to be new."""
        background = self._background
        offset_s = background.surroundings.date_s() - background.now_us() / 1e6
        if abs(offset_s - self._records.date_offset_s) > 0.01:
            self._records.date_offset_s = offset_s

    def _grants(self) -> Iterator[_Grant]:
        for id, queue in self._tasks.queues.items():
            if isinstance(queue, TaskBacklog):
                leases = (lease for lease in queue.leases.values() if lease.pushed)
                yield from (_Grant(each.node, (id, each.id), each.pushed) for each in leases)
            elif isinstance(queue, ActorRoute) and queue.pushed:
                yield _Grant(queue.node, (id, queue.incarnation), queue.pushed)

    async def _survey(self, grants: list[_Grant]) -> None:
        """Ask the hosts about each grant that has a task which is not known to have begun."""
        by_host: dict[NodeRef, list[_Grant]] = {}
        for grant in grants:
            if not all(pending.began for pending in grant.pushed.values()):
                by_host.setdefault(grant.host, []).append(grant)
        self._cost_s += _QUESTION_COST_S * len(by_host)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HOSTS_TIMEOUT_S):
                await asyncio.gather(*(self._ask(*each) for each in by_host.items()))

    async def _ask(self, host: NodeRef, grants: list[_Grant]) -> None:
        """Note which of the tasks that were pushed ahead of the question have begun."""
        asked = [grant.oldest() for grant in grants]
        answers = await self._locator.progress(host, [grant.key for grant in grants])
        now_s = self._records.date_s()
        for grant, pendings, progress in zip(grants, asked, answers, strict=True):
            grant.pid, push = progress.pid, (host, grant.key[1])
            for pending in pendings:
                if pending.push == push and not reason_on_host(pending, progress):
                    grant.running += 1
                    pending.began = pending.began or (now_s - progress.running_s, progress.pid)
            grant.running = max(grant.running, len(progress.begun))

    def _take(self, grants: list[_Grant]) -> None:
        began_s, running = self._background.cpu_s(), []
        self._read_date()
        for grant in grants:
            oldest = grant.oldest()
            # Short tasks have ended since their host answered, and others have taken their places.
            vacant = grant.running - sum(pending.began is not None for pending in oldest)
            for pending in islice((each for each in oldest if not each.began), max(vacant, 0)):
                pending.began = self._records.date_s(), grant.pid
            running += [pending for pending in oldest if pending.began]
        waiting = self._tasks.oldest(len(running) + MAX_WAITING_ROWS)
        self._unstored += self._records.take(running, waiting)
        self._cost_s += self._background.cpu_s() - began_s
