"""As host: keeps `HostedLease.awaited` true for each worker that waits for objects.

A false DEADLOCK would need an old trace to meet a new stall. A worker says that it is stalled
only after more than one round of tracing, so by then every trace is newer than the stall.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from roost import protocol as p
from roost.internal.reports_pb2 import HostedLease
from roost.internal.types_pb2 import Awaited
from roost.protocol import NodeRef, ObjectId
from roost.system.ids import new_id
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.table import ObjectTable
from roost_raylet.reasons.tracing import trace_each

_ROUND_S = 0.8 * p.STALLED_AFTER_S
# Shared among the workers that wait, each of which gets at least the second.
_MAX_IDS_IN_ROUND = 4096
_MIN_IDS = 4
# How many owners deep a chain of inputs is followed.
_MAX_HOPS = 8
_OWNER_PATIENCE_S = 1.0
# Of each kind, in one lease's report.
_MAX_REPORTED = 64
_MAX_NAME_CHARACTERS = 200
_PREFIX_CHARACTERS = len(new_id())


class WorkerWait:
    """What one worker waits for. `prefix` starts the hex part of each id that it makes."""

    def __init__(
        self, waits: "WorkerWaits", prefix: str, status: Callable[[], HostedLease | None]
    ) -> None:
        self.status = status
        self._waits = waits
        self._prefix = prefix
        # What it has asked for and not been sent, oldest first, with the round in which it asked.
        # A wait that has timed out stays here, so a worker that polls shows what it polls.
        self._watched: dict[ObjectId, int] = {}
        self.stall: p.Stalled | None = None
        # The stream whose reader it waits for, if that blocks it, and the round in which it asked.
        self._pause: tuple[p.AwaitStreamCapacity, int] | None = None
        waits.workers[prefix] = self

    @property
    def is_idle(self) -> bool:
        return not (self._watched or self.stall or self._pause)

    @property
    def blocked_by(self) -> p.Stalled | p.AwaitStreamCapacity | None:
        """What it has waited for long enough, and with no timeout, to count as stalled."""
        if self._pause and self._pause[1] < self._waits.round - 2:
            return self._pause[0]
        return self.stall

    def watch(self, ids: list[ObjectId]) -> None:
        self._watched.update(dict.fromkeys(ids, self._waits.round))
        self._waits.follow(self)

    def unwatch(self, ids: Iterable[ObjectId]) -> None:
        if self._watched:
            for object_id in ids:
                self._watched.pop(object_id, None)
            if not (self._watched or self._pause):
                self.show(None)

    def on_stalled(self, stalled: p.Stalled) -> None:
        self.stall = stalled if stalled.ids else None
        if stalled.ids:
            self._waits.follow(self)
        else:
            self.show(None)

    @contextlib.contextmanager
    def paused(self, question: p.AwaitStreamCapacity) -> Iterator[None]:
        """Within it, the worker's generator waits for its items to be read."""
        if not question.blocks_worker:
            yield
            return
        self._pause = question, self._waits.round
        self._waits.follow(self)
        try:
            yield
        finally:
            self._pause = None
            self.show(None)

    def leave(self) -> None:
        self._watched, self.stall, self._pause = {}, None, None
        del self._waits.workers[self._prefix]
        self.show(None)

    def sample(self, most: int) -> list[ObjectId]:
        if isinstance(blocked_by := self.blocked_by, p.AwaitStreamCapacity):
            return [p.stream_id(blocked_by.task)]
        if self.stall:
            missing = [key for key in self.stall.ids if key in self._watched]
            return missing[:: len(missing) // most + 1]
        watched, half = self._watched.items(), most // 2
        ends = (*itertools.islice(watched, half), *itertools.islice(reversed(watched), half))
        return [key for key, asked in dict(ends).items() if asked < self._waits.round - 1]

    def show(self, awaited: Awaited | None) -> None:
        if (status := self.status()) is None:
            return
        if awaited is None:
            if status.HasField("awaited"):
                status.ClearField("awaited")
                self._waits.reporter.urgent()
        elif awaited != status.awaited:
            status.awaited.CopyFrom(awaited)
            self._waits.reporter.changed()


class WorkerWaits:
    def __init__(
        self, peers: Peers, objects: ObjectTable, reporter: Reporter, background: Background
    ) -> None:
        self.reporter = reporter
        self.round = 0
        # By prefix.
        self.workers: dict[str, WorkerWait] = {}
        self._peers = peers
        self._objects = objects
        self._background = background
        self._followed: set[WorkerWait] = set()
        self._running = False
        peers.answer(p.TraceObjects, self._answer)

    def follow(self, wait: WorkerWait) -> None:
        self._followed.add(wait)
        if not self._running:
            self._running = True
            self._background.spawn(self._run())

    async def _trace(self, lists: list[list[ObjectId]]) -> list[p.Trace]:
        """One trace for each list, with one question to each owner at each hop."""
        traces = [p.Trace(elsewhere=set(ids)) for ids in lists]
        for _ in range(_MAX_HOPS):
            by_owner: defaultdict[NodeRef, dict[int, list[ObjectId]]] = defaultdict(dict)
            for index, trace in enumerate(traces):
                for object_id in sorted(trace.elsewhere)[: p.MAX_AWAITED_IDS]:
                    by_owner[self._peers.owner_of(object_id)].setdefault(index, []).append(
                        object_id
                    )
                trace.elsewhere.clear()
            if not by_owner:
                break
            await asyncio.gather(*(self._ask(*each, traces) for each in by_owner.items()))
        return traces

    async def _run(self) -> None:
        try:
            while self._followed:
                await asyncio.gather(self._refresh(), asyncio.sleep(_ROUND_S))
        finally:
            self._running = False

    async def _refresh(self) -> None:
        self.round += 1
        self._followed = {each for each in self._followed if not each.is_idle}
        followed = [(each, each.blocked_by) for each in self._followed]
        share = _MAX_IDS_IN_ROUND // max(len(followed), 1)
        most = min(max(share, _MIN_IDS), p.MAX_AWAITED_IDS)
        traces = await self._trace([each.sample(most) for each, _ in followed])
        for (wait, blocked_by), trace in zip(followed, traces, strict=True):
            # Otherwise it woke while the owners were asked.
            if wait.blocked_by is blocked_by and not wait.is_idle:
                wait.show(_awaited(trace, blocked_by))

    async def _ask(
        self, owner: NodeRef, lists: dict[int, list[ObjectId]], traces: list[p.Trace]
    ) -> None:
        with contextlib.suppress(NodeGone, TimeoutError):
            async with asyncio.timeout(_OWNER_PATIENCE_S):
                answer = await self._peers.ask(owner, p.TraceObjects(list(lists.values())))
            for index, found in zip(lists, answer.traces, strict=True):
                traces[index].demands |= found.demands
                traces[index].leases |= found.leases
                traces[index].elsewhere |= found.elsewhere

    async def _answer(self, question: p.TraceObjects) -> p.ObjectTraces:
        return p.ObjectTraces(trace_each(self._objects, question.lists, self._lease_of_creator))

    def _lease_of_creator(self, object_id: ObjectId) -> int | None:
        worker = self.workers.get(p.hex_of(object_id)[:_PREFIX_CHARACTERS])
        return status.id if worker and (status := worker.status()) else None


def _awaited(
    trace: p.Trace, blocked_by: p.Stalled | p.AwaitStreamCapacity | None
) -> Awaited | None:
    paused = isinstance(blocked_by, p.AwaitStreamCapacity)
    if not (trace.demands or trace.leases or paused):
        return None
    return Awaited(
        demand_ids=sorted(trace.demands)[:_MAX_REPORTED],
        lease_ids=sorted(trace.leases)[:_MAX_REPORTED],
        untimed=blocked_by is not None,
        task_name=blocked_by.task_name[:_MAX_NAME_CHARACTERS] if blocked_by else "",
        paused=paused,
    )
