"""Reports which demands and leases each of this node's workers waits for, in `HostedLease.awaited`.

The GCS needs this to find deadlocks. In each round, the host has the owners trace a sample of the
objects that its workers lack. Leaving objects out can hide a deadlock, but cannot invent one.

A false DEADLOCK would need an old trace to meet a new stall. A worker says that it is stalled only
after more than one round, so by then every trace is newer than the stall.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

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
# The workers that wait share this many objects in a round, but each gets at least `_MIN_IDS`.
_MAX_IDS_IN_ROUND = 4096
_MIN_IDS = 4
# How many owners deep a chain of inputs is followed.
_MAX_HOPS = 8
_OWNER_TIMEOUT_S = 1.0
# One lease's report names at most this many demands, and this many leases.
_MAX_REPORTED = 64
_MAX_NAME_CHARACTERS = 200
_PREFIX_CHARACTERS = len(new_id())


class _GeneratorPause(NamedTuple):
    """A generator's request for stream capacity, which blocks its worker."""

    question: p.AwaitStreamCapacity
    asked_in_round: int


class WorkerWait:
    """What one worker waits for. `prefix` starts the hex part of each object id that it makes."""

    def __init__(
        self, waits: "WorkerWaits", prefix: str, status: Callable[[], HostedLease | None]
    ) -> None:
        self.status = status
        self._waits = waits
        self._prefix = prefix
        # The objects that the worker has asked for and not been sent, oldest first, each with the
        # round in which it asked. A wait that has timed out stays here, so a worker that polls
        # shows what it polls.
        self._watched: dict[ObjectId, int] = {}
        self.stall: p.Stalled | None = None
        self._pause: _GeneratorPause | None = None
        waits.workers[prefix] = self

    @property
    def is_idle(self) -> bool:
        """True if the worker waits for nothing."""
        return not (self._watched or self.stall or self._pause)

    @property
    def blocked_by(self) -> p.Stalled | p.AwaitStreamCapacity | None:
        """What it has waited for long enough, and with no timeout, to count as stalled."""
        if self._pause and self._pause.asked_in_round < self._waits.round - 2:
            return self._pause.question
        return self.stall

    def watch(self, ids: list[ObjectId]) -> None:
        """Note that the worker has asked for these objects."""
        self._watched.update(dict.fromkeys(ids, self._waits.round))
        self._waits.follow(self)

    def unwatch(self, ids: Iterable[ObjectId]) -> None:
        """Note that the worker has got or dropped these objects."""
        if self._watched:
            for object_id in ids:
                self._watched.pop(object_id, None)
            if not (self._watched or self._pause):
                self.report(None)

    def on_stalled(self, stalled: p.Stalled) -> None:
        """Note that the worker has stalled. If it has woken, clear its report at once."""
        self.stall = stalled if stalled.ids else None
        if stalled.ids:
            self._waits.follow(self)
        else:
            self.report(None)

    @contextlib.contextmanager
    def paused(self, question: p.AwaitStreamCapacity) -> Iterator[None]:
        """Note, for the length of a `with` block, that a generator waits for its items to be read.

        The pause counts as a stall on the reader's lease, so the GCS sees the cycle if that reader
        waits for the same actor.
        """
        if not question.blocks_worker:
            yield
            return
        self._pause = _GeneratorPause(question, self._waits.round)
        self._waits.follow(self)
        try:
            yield
        finally:
            self._pause = None
            self.report(None)

    def leave(self) -> None:
        """Forget a worker that has exited."""
        self._watched = {}
        self.stall = self._pause = None
        del self._waits.workers[self._prefix]
        self.report(None)

    def sample(self, limit: int) -> list[ObjectId]:
        """Return at most `most` of the objects that the worker waits for, to be traced."""
        blocked_by = self.blocked_by
        if isinstance(blocked_by, p.AwaitStreamCapacity):
            return [p.stream_id(blocked_by.task)]
        if self.stall:
            missing = [key for key in self.stall.ids if key in self._watched]
            stride = len(missing) // limit + 1
            return missing[::stride]
        # Take the oldest and the newest, but none that has been awaited for less than a round.
        watched, half = self._watched.items(), limit // 2
        ends = (*itertools.islice(watched, half), *itertools.islice(reversed(watched), half))
        return [key for key, asked in dict(ends).items() if asked < self._waits.round - 1]

    def report(self, awaited: Awaited | None) -> None:
        """Put what the worker waits for in its lease's status, or with None clear that at once."""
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
    """Traces the waits of this node's workers in rounds, and answers other hosts' traces."""

    def __init__(
        self, peers: Peers, objects: ObjectTable, reporter: Reporter, background: Background
    ) -> None:
        self.reporter = reporter
        self.round = 0
        # What each worker waits for, by the prefix of its ids.
        self.workers: dict[str, WorkerWait] = {}
        self._peers = peers
        self._objects = objects
        self._background = background
        self._followed: dict[WorkerWait, None] = {}
        self._running = False

    def follow(self, wait: WorkerWait) -> None:
        """Include a worker in each round, until it waits for nothing."""
        self._followed[wait] = None
        if not self._running:
            self._running = True
            self._background.spawn(self._run())

    async def _trace(self, lists: list[list[ObjectId]]) -> list[p.Trace]:
        """Return one trace for each list of objects, asking each owner once at each hop."""
        traces = [p.Trace(elsewhere=set(ids)) for ids in lists]
        for _ in range(_MAX_HOPS):
            by_owner: defaultdict[NodeRef, dict[int, list[ObjectId]]] = defaultdict(dict)
            for index, trace in enumerate(traces):
                for object_id in sorted(trace.elsewhere)[: p.MAX_AWAITED_IDS]:
                    if owner := self._objects.owners.owner_of(object_id):
                        by_owner[owner].setdefault(index, []).append(object_id)
                trace.elsewhere.clear()
            if not by_owner:
                break
            await asyncio.gather(*(self._ask_owner(*each, traces) for each in by_owner.items()))
        return traces

    async def _run(self) -> None:
        try:
            while self._followed:
                await asyncio.gather(self._run_round(), asyncio.sleep(_ROUND_S))
        finally:
            self._running = False

    async def _run_round(self) -> None:
        """Run one round: trace a sample for each waiting worker, and update its lease's status."""
        self.round += 1
        self._followed = {each: None for each in self._followed if not each.is_idle}
        followed = [(each, each.blocked_by) for each in self._followed]
        share = _MAX_IDS_IN_ROUND // max(len(followed), 1)
        limit = min(max(share, _MIN_IDS), p.MAX_AWAITED_IDS)
        traces = await self._trace([each.sample(limit) for each, _ in followed])
        for (wait, blocked_by), trace in zip(followed, traces, strict=True):
            # If the worker woke while the owners were asked, this round's trace is dropped.
            if wait.blocked_by is blocked_by and not wait.is_idle:
                wait.report(_awaited(trace, blocked_by))

    async def _ask_owner(
        self, owner: NodeRef, lists: dict[int, list[ObjectId]], traces: list[p.Trace]
    ) -> None:
        """Add one owner's answer to the traces. An owner that is dead or slow adds nothing."""
        with contextlib.suppress(NodeGone, TimeoutError):
            async with asyncio.timeout(_OWNER_TIMEOUT_S):
                answer = await self._peers.ask(owner, p.TraceObjects(list(lists.values())))
            for index, found in zip(lists, answer.traces, strict=True):
                traces[index].demands |= found.demands
                traces[index].leases |= found.leases
                traces[index].elsewhere |= found.elsewhere

    async def answer(self, question: p.TraceObjects) -> p.ObjectTraces:
        return p.ObjectTraces(trace_each(self._objects, question.lists, self._lease_of_creator))

    def _lease_of_creator(self, object_id: ObjectId) -> int | None:
        """Return the lease of the worker that made an object, if that is a worker of this node."""
        worker = self.workers.get(p.hex_of(object_id)[:_PREFIX_CHARACTERS])
        status = worker.status() if worker else None
        return status.id if status else None


def _awaited(
    trace: p.Trace, blocked_by: p.Stalled | p.AwaitStreamCapacity | None
) -> Awaited | None:
    """Return a trace as it is reported, or None if there is nothing to report."""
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
