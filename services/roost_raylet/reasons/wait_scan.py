"""Scans this home's tasks and calls for those that wait for something other than a lease.

The GCS sees only how many leases each backlog wants. With this list in the node's reports, `roost
why` and the dashboard also show calls behind other calls, tasks that lack inputs, lost results
and crash loops. The scan changes no task.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from roost import protocol as p
from roost.core.model.reasons import ReasonCode
from roost.internal.reports_pb2 import NodeReport, TaskWait
from roost.protocol import NodeRef
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.creations import Creations
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import SLICE
from roost_raylet.reasons.locating import WaitLocator, crash_loop_of, pushed_wait, reason_on_host

MAX_ENTRIES = 1000
# Work that was submitted more recently is left out, as most of it is about to run.
_MIN_AGE_US = 250_000
_MIN_PAUSE_S = 0.1
# Scans are this far apart, unless a listed task has ended or a task was too young to list.
_QUIET_PAUSE_S = 0.5
_MAX_PAUSE_S = 10.0
# With very many tasks, scans are spaced so as to take about a fiftieth of the raylet's time.
_PAUSE_PER_COST = 50
_ENTRIES_IN_EVERY_REPORT = 10
_MAX_NAME_CHARACTERS = 200

log = structlog.get_logger()


@dataclass(slots=True)
class _AlikeTasks:
    """Tasks of one function and job that wait for the same thing."""

    oldest: PendingTask
    count: int = 0
    # Set for tasks that have been pushed.
    progress: p.Progress | None = None


class WaitScanner:
    """Scans the unfinished tasks again and again, and keeps the last scan's entries for reports."""

    def __init__(
        self,
        objects: ObjectTable,
        tasks: Tasks,
        creations: Creations,
        locator: WaitLocator,
        on_scanned: Callable[[list[tuple[PendingTask, TaskWait]]], None],
        reporter: Reporter,
        background: Background,
    ) -> None:
        self._objects = objects
        self._tasks = tasks
        self._creations = creations
        self._locator = locator
        self._on_scanned = on_scanned
        self._reporter = reporter
        self._now_us, self._cpu_s = background.now_us, background.cpu_s
        self._entries: list[TaskWait] = []
        self._is_reported = False
        # The CPU time that the last scan took.
        self._cost_s = 0.0
        # The oldest task of each entry.
        self._watched: list[PendingTask] = []
        self._saw_young_work = False

    def describe(self, report: NodeReport) -> None:
        """Add the entries to a report. A long list goes only in the first report after a scan."""
        if not self._is_reported or len(self._entries) <= _ENTRIES_IN_EVERY_REPORT:
            report.task_waits.SetInParent()
            report.task_waits.entries.extend(self._entries)
            self._is_reported = True

    async def run(self) -> NoReturn:
        """Scan for ever, and ask for a report whenever there is or was something to list."""
        while True:
            self._cost_s = 0.0
            entries = []
            try:
                entries = [*await self._waiting_tasks(), *await self._waiting_constructors()]
            except Exception:
                # A fault here loses only reasons, and must not stop the node.
                log.exception("cannot survey the waiting tasks")
            self._cost_s += self._locator.forget_searches()
            if entries or self._entries:
                self._reporter.changed()
            self._entries = entries[:MAX_ENTRIES]
            self._is_reported = False
            await self._pause()

    async def _pause(self) -> None:
        """Wait for the next scan: longer after a costly one, and less if the list may be stale."""
        await asyncio.sleep(min(_PAUSE_PER_COST * self._cost_s, _MAX_PAUSE_S))
        for _ in range(round(_QUIET_PAUSE_S / _MIN_PAUSE_S)):
            await asyncio.sleep(_MIN_PAUSE_S)
            if self._saw_young_work or any(pending.ended for pending in self._watched):
                break

    async def _waiting_tasks(self) -> list[TaskWait]:
        """Return one entry for each set of alike waiting tasks, oldest first."""
        alike_by_key: dict[Hashable, _AlikeTasks] = {}
        pushed: defaultdict[NodeRef, dict[tuple[str, int], list[PendingTask]]] = defaultdict(dict)
        unfinished = self._tasks.unfinished()
        cutoff_us = self._now_us() - _MIN_AGE_US
        self._saw_young_work = bool(unfinished) and unfinished[-1].submitted_us > cutoff_us
        for start in range(0, len(unfinished), SLICE):
            began_s = self._cpu_s()
            for pending in unfinished[start : start + SLICE]:
                if pending.submitted_us > cutoff_us:
                    break
                if self._objects.lost and self._locator.concerns_loss(pending):
                    _count(alike_by_key, pending, ReasonCode.RECONSTRUCTING)
                elif pending.push and pending.queue:
                    node, grant = pending.push
                    pushed[node].setdefault((pending.queue.id, grant), []).append(pending)
                elif not pending.ended and (awaited := self._awaited_by(pending)):
                    _count(alike_by_key, pending, awaited)
            self._cost_s += self._cpu_s() - began_s
            await asyncio.sleep(0)
        await asyncio.gather(*(self._count_pushed(alike_by_key, *each) for each in pushed.items()))
        listed = sorted(alike_by_key.values(), key=lambda each: each.oldest.submitted_us)[
            :MAX_ENTRIES
        ]
        self._watched = [each.oldest for each in listed]
        async with asyncio.TaskGroup() as task_group:
            locating = []
            # Each may search a long queue, so only one starts in a turn of the loop.
            for alike in listed:
                locating.append(task_group.create_task(self._entry(alike)))
                await asyncio.sleep(0)
        entries = [each.result() for each in locating]
        self._on_scanned(list(zip(self._watched, entries, strict=True)))
        return entries

    def _awaited_by(self, pending: PendingTask) -> Hashable:
        """Return a key for what an unpushed task waits for, or None if it needs no entry.

        The GCS itself lists the tasks in backlogs, and the calls of actors that are not running.
        """
        queue = pending.queue
        if pending.crashes and crash_loop_of(pending):
            return ReasonCode.CRASH_LOOP
        if isinstance(queue, ActorRoute):
            if not queue.node:
                return None
            pending = queue.ahead_of(pending)
            if pending.state in (TaskState.PUSHED, TaskState.PAUSED):
                return pending.task.id
            if pending.state is not TaskState.WAITING:
                return None
        elif isinstance(queue, TaskBacklog):
            return None
        missing = self._locator.first_missing(pending.task.inputs)
        if missing is None:
            return None
        producer = self._objects.producer_of(missing)
        if isinstance(producer, PendingTask):
            return producer.queue.id if producer.queue else producer.task.name
        return p.owner_of(missing)

    async def _count_pushed(
        self,
        alike_by_key: dict[Hashable, _AlikeTasks],
        host: NodeRef,
        by_grant: dict[tuple[str, int], list[PendingTask]],
    ) -> None:
        """Ask a host which of the tasks that were pushed to it have not begun, and count those."""
        answers = await self._locator.progress(host, list(by_grant))
        # Roughly what the question cost both ends.
        self._cost_s += 0.0002 + 0.00001 * len(answers)
        for pendings, progress in zip(by_grant.values(), answers, strict=True):
            if not progress.reasons:
                continue
            for index, pending in enumerate(pendings, start=1):
                reason = reason_on_host(pending, progress)
                # The GCS lists the tasks whose environment is being built.
                if reason and reason.reason != ReasonCode.PREPARING_ENV:
                    _count(alike_by_key, pending, reason.reason).progress = progress
                if index % SLICE == 0:
                    await asyncio.sleep(0)

    async def _entry(self, alike: _AlikeTasks) -> TaskWait:
        """Return the entry for some alike tasks, which describes the oldest of them."""
        pending = alike.oldest
        if alike.progress:
            wait = pushed_wait(pending, alike.progress)
        else:
            wait = await self._locator.locate_task(pending)
        wait.id = pending.queue.id if pending.queue else pending.job.id
        wait.job_id = pending.job.id
        wait.name = pending.task.name[:_MAX_NAME_CHARACTERS]
        wait.count = alike.count
        wait.waited_ms = max(self._now_us() - pending.submitted_us, 0) // 1000
        return wait

    async def _waiting_constructors(self) -> list[TaskWait]:
        """Return an entry for each actor of this node whose constructor lacks an input."""
        entries: list[TaskWait] = []
        began_s = self._cpu_s()
        actors = list(filter(self._locator.may_lack_input, self._creations.actors.values()))
        self._cost_s += self._cpu_s() - began_s
        for actor in actors:
            if len(entries) >= MAX_ENTRIES:
                break
            wait = await self._locator.locate_constructor(actor)
            if wait.input:
                spec = actor.spec
                wait.id, wait.name, wait.job_id = spec.id, spec.name or spec.class_name, spec.job_id
                wait.waited_ms = max(self._now_us() - spec.submitted_us, 0) // 1000
                wait.count, wait.constructor = 1, True
                entries.append(wait)
        return entries


def _count(
    alike_by_key: dict[Hashable, _AlikeTasks], pending: PendingTask, awaited: Hashable
) -> _AlikeTasks:
    """Count a task among those that are like it, and return that set."""
    queue_id = pending.queue.id if pending.queue else ""
    key = pending.job.id, pending.task.name, queue_id, awaited
    alike = alike_by_key.get(key)
    if alike is None:
        alike = alike_by_key[key] = _AlikeTasks(pending)
    alike.count += 1
    return alike
