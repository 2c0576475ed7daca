"""As home: keeps a list of the tasks and calls that wait for something other than a lease.

The GCS sees only how many leases each backlog wants. With this list in the node's reports, `roost
why` and the dashboard also show calls behind other calls, tasks that lack inputs, and crash loops.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from roost import protocol as p
from roost.core.model.reasons import ReasonCode
from roost.internal.reports_pb2 import NodeReport, TaskWait
from roost.protocol import NodeRef
from roost.system.service import now_us
from roost_raylet.background import SLICE
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.home.actor_calls import ActorRoute
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.creations import Creations
from roost_raylet.home.tasks import PendingTask, Tasks
from roost_raylet.objects.table import ObjectTable
from roost_raylet.reasons.locating import Locator, crash_loop_of, pushed_wait, reason_on_host

MAX_ENTRIES = 1000
# Work that was submitted more recently is left out, as most of it is about to run.
_MIN_AGE_US = 250_000
_MIN_PAUSE_S = 0.1
# Surveys are this far apart unless one that was listed has ended, or one was too young.
_QUIET_PAUSE_S = 0.5
_MAX_PAUSE_S = 10.0
# With very many tasks, surveys are spaced so as to take about a fiftieth of the raylet's time.
_PAUSE_PER_COST = 50
_ENTRIES_IN_EVERY_REPORT = 10
_MAX_NAME_CHARACTERS = 200

log = structlog.get_logger()


@dataclass(slots=True)
class _Alike:
    """Tasks of one function and job that wait for the same thing."""

    oldest: PendingTask
    count: int = 0
    # Set for tasks that have been pushed.
    progress: p.Progress | None = None


class Survey:
    def __init__(
        self,
        objects: ObjectTable,
        tasks: Tasks,
        creations: Creations,
        locator: Locator,
        on_surveyed: Callable[[list[tuple[PendingTask, TaskWait]]], None],
        reporter: Reporter,
    ) -> None:
        self._objects = objects
        self._tasks = tasks
        self._creations = creations
        self._locator = locator
        self._on_surveyed = on_surveyed
        self._reporter = reporter
        self._entries: list[TaskWait] = []
        self._is_reported = False
        self._cost_s = 0.0
        # The oldest task of each entry.
        self._watched: list[PendingTask] = []
        self._saw_young_work = False

    def describe(self, report: NodeReport) -> None:
        if not self._is_reported or len(self._entries) <= _ENTRIES_IN_EVERY_REPORT:
            report.task_waits.SetInParent()
            report.task_waits.entries.extend(self._entries)
            self._is_reported = True

    async def run(self) -> NoReturn:
        while True:
            self._cost_s, entries = 0.0, []
            try:
                entries = [*await self._waiting_tasks(), *await self._waiting_constructors()]
            except Exception:
                # A reason that is lost must not stop the node.
                log.exception("cannot survey the waiting tasks")
            self._cost_s += self._locator.forget_searches()
            if entries or self._entries:
                self._reporter.changed()
            self._entries, self._is_reported = entries[:MAX_ENTRIES], False
            await asyncio.sleep(min(_PAUSE_PER_COST * self._cost_s, _MAX_PAUSE_S))
            for _ in range(round(_QUIET_PAUSE_S / _MIN_PAUSE_S)):
                await asyncio.sleep(_MIN_PAUSE_S)
                if self._saw_young_work or any(pending.ended for pending in self._watched):
                    break

    async def _waiting_tasks(self) -> list[TaskWait]:
        groups: dict[Hashable, _Alike] = {}
        pushed: defaultdict[NodeRef, dict[tuple[str, int], list[PendingTask]]] = defaultdict(dict)
        unfinished, newest_us = self._tasks.unfinished(), now_us() - _MIN_AGE_US
        self._saw_young_work = bool(unfinished) and unfinished[-1].submitted_us > newest_us
        for start in range(0, len(unfinished), SLICE):
            began_s = time.thread_time()
            for pending in unfinished[start : start + SLICE]:
                if pending.submitted_us > newest_us:
                    break
                if pending.push and pending.queue:
                    node, grant = pending.push
                    pushed[node].setdefault((pending.queue.id, grant), []).append(pending)
                elif not pending.ended and (awaited := self._awaited_by(pending)):
                    _count(groups, pending, awaited)
            self._cost_s += time.thread_time() - began_s
            await asyncio.sleep(0)
        await asyncio.gather(*(self._count_pushed(groups, *each) for each in pushed.items()))
        listed = sorted(groups.values(), key=lambda each: each.oldest.submitted_us)[:MAX_ENTRIES]
        self._watched = [each.oldest for each in listed]
        async with asyncio.TaskGroup() as group:
            locating = []
            # Each may search a long queue, so only one starts in a turn of the loop.
            for alike in listed:
                locating.append(group.create_task(self._entry(alike)))
                await asyncio.sleep(0)
        entries = [each.result() for each in locating]
        self._on_surveyed(list(zip(self._watched, entries, strict=True)))
        return entries

    def _awaited_by(self, pending: PendingTask) -> Hashable:
        """Return what tells this unpushed task's wait from others, or None if the GCS lists it."""
        queue = pending.queue
        if pending.crashes and crash_loop_of(pending):
            return ReasonCode.CRASH_LOOP
        if isinstance(queue, ActorRoute):
            # While an actor is not running, it is listed itself, with the reason of its calls.
            if not queue.node:
                return None
            if not (pending := queue.ahead_of(pending)).missing_inputs:
                return pending.task.id if pending.push or pending in queue.paused else None
        elif isinstance(queue, TaskBacklog):
            return None
        if (missing := self._locator.first_missing(pending.task.inputs)) is None:
            return None
        producer = self._objects.producer_of(missing)
        if isinstance(producer, PendingTask):
            return producer.queue.id if producer.queue else producer.task.name
        return p.owner_of(missing)

    async def _count_pushed(
        self,
        groups: dict[Hashable, _Alike],
        host: NodeRef,
        by_grant: dict[tuple[str, int], list[PendingTask]],
    ) -> None:
        answers = await self._locator.progress(host, list(by_grant))
        # Roughly what the question cost both ends.
        self._cost_s += 0.0002 + 0.00001 * len(answers)
        for pendings, progress in zip(by_grant.values(), answers, strict=True):
            for index, pending in enumerate(pendings if progress.reasons else (), start=1):
                reason = reason_on_host(pending, progress)
                # The GCS lists the tasks whose environment is being built.
                if reason and reason.reason != ReasonCode.PREPARING_ENV:
                    _count(groups, pending, reason.reason).progress = progress
                if index % SLICE == 0:
                    await asyncio.sleep(0)

    async def _entry(self, alike: _Alike) -> TaskWait:
        pending = alike.oldest
        if alike.progress:
            wait = pushed_wait(pending, alike.progress)
        else:
            wait = await self._locator.task(pending)
        wait.id, wait.job_id = pending.queue.id if pending.queue else pending.job.id, pending.job.id
        wait.name, wait.count = pending.task.name[:_MAX_NAME_CHARACTERS], alike.count
        wait.waited_ms = max(now_us() - pending.submitted_us, 0) // 1000
        return wait

    async def _waiting_constructors(self) -> list[TaskWait]:
        began_s, entries = time.thread_time(), list[TaskWait]()
        actors = [each for each in self._creations.actors.values() if each.spec.awaits_inputs]
        self._cost_s += time.thread_time() - began_s
        for actor in actors:
            if (
                len(entries) < MAX_ENTRIES
                and (wait := await self._locator.constructor(actor)).input
            ):
                spec = actor.spec
                wait.id, wait.name, wait.job_id = spec.id, spec.name or spec.class_name, spec.job_id
                wait.waited_ms = max(now_us() - spec.submitted_us, 0) // 1000
                wait.count, wait.constructor = 1, True
                entries.append(wait)
        return entries


def _count(groups: dict[Hashable, _Alike], pending: PendingTask, awaited: Hashable) -> _Alike:
    key = pending.job.id, pending.task.name, pending.queue.id if pending.queue else "", awaited
    if (alike := groups.get(key)) is None:
        alike = groups[key] = _Alike(pending)
    alike.count += 1
    return alike
