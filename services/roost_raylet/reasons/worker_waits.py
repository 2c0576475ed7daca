"""As host: keeps `HostedLease.awaited` true for each worker that waits for objects.

A false DEADLOCK would need an old trace to meet a new stall. A worker says that it is stalled
only after more than one round of tracing, so by then every trace is newer than the stall.
"""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

from roost.internal.reports_pb2 import HostedLease
from roost.internal.types_pb2 import Awaited
from roost.sdk import protocol as p
from roost.sdk.protocol import NodeRef, ObjectId
from roost_raylet.background import Background
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.table import Objects
from roost_raylet.reasons.call_cycles import find_call_cycle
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


class WorkerWait:
    """What one worker waits for."""

    def __init__(
        self, waits: "WorkerWaits", job: p.Job, status: Callable[[], HostedLease | None]
    ) -> None:
        self.job = job
        self._waits = waits
        self._status = status
        # What it has asked for and not been sent, oldest first, with the round in which it asked.
        # A wait that has timed out stays here, so a worker that polls shows what it polls.
        self._watched: dict[ObjectId, int] = {}
        self.stall: p.Stalled | None = None
        self.stalled_rounds = 0

    @property
    def is_idle(self) -> bool:
        return not (self._watched or self.stall)

    def is_stalled_as(self, runner: str) -> bool:
        status = self._status()
        return bool(self.stall and status and runner == (self.stall.actor_id or str(status.id)))

    def watch(self, ids: list[ObjectId]) -> None:
        self._watched.update(dict.fromkeys(ids, self._waits.round))
        self._waits.follow(self)

    def unwatch(self, ids: Iterable[ObjectId]) -> None:
        if self._watched:
            for object_id in ids:
                self._watched.pop(object_id, None)
            if not self._watched:
                self.show(None)

    def on_stalled(self, stalled: p.Stalled) -> None:
        self.stall, self.stalled_rounds = stalled if stalled.ids else None, 0
        if stalled.ids:
            self._waits.follow(self)
        else:
            self.show(None)

    def leave(self) -> None:
        self._watched, self.stall = {}, None
        self.show(None)

    def sample(self, most: int) -> list[ObjectId]:
        if self.stall:
            missing = [key for key in self.stall.ids if key in self._watched]
            return missing[:: len(missing) // most + 1]
        watched, half = self._watched.items(), most // 2
        ends = (*itertools.islice(watched, half), *itertools.islice(reversed(watched), half))
        return [key for key, asked in dict(ends).items() if asked < self._waits.round - 1]

    def show(self, awaited: Awaited | None) -> None:
        if (status := self._status()) is None:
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
        self, peers: Peers, objects: Objects, reporter: Reporter, background: Background
    ) -> None:
        self.reporter = reporter
        self.round = 0
        self._peers = peers
        self._objects = objects
        self._background = background
        self._followed: set[WorkerWait] = set()
        self._running = False
        peers.answer(p.TraceObjects, self._answer)
        peers.answer(p.FindStall, self._find_stall)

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
        followed = [(each, each.stall) for each in self._followed]
        share = _MAX_IDS_IN_ROUND // max(len(followed), 1)
        most = min(max(share, _MIN_IDS), p.MAX_AWAITED_IDS)
        traces = await self._trace([each.sample(most) for each, _ in followed])
        for (wait, stall), trace in zip(followed, traces, strict=True):
            # Otherwise it woke while the owners were asked.
            if wait.stall is stall and not wait.is_idle:
                wait.show(_awaited(trace, untimed=stall is not None))
                if stall and stall.actor_id and trace.runners:
                    wait.stalled_rounds += 1
                    # Ever less often, as a long stall is seldom a cycle.
                    if wait.stalled_rounds.bit_count() == 1:
                        self._background.spawn(self._tell_of_cycle(wait.job, stall))

    async def _tell_of_cycle(self, job: p.Job, stall: p.Stalled) -> None:
        peers = self._peers
        if job.home and (reason := await find_call_cycle(peers, peers.me, stall.actor_id)):
            peers.send(job.home, p.Tell(job.id, f"task {stall.task_name}", reason))

    async def _find_stall(self, question: p.FindStall) -> p.Answer:
        found = next((each for each in self._followed if each.is_stalled_as(question.runner)), None)
        if found and (stall := found.stall):
            traces = await self._trace([found.sample(p.MAX_AWAITED_IDS)])
            if found.stall is stall:
                return p.Answer(stall.task_name.encode(), traces=tuple(traces))
        return p.Answer()

    async def _ask(
        self, owner: NodeRef, lists: dict[int, list[ObjectId]], traces: list[p.Trace]
    ) -> None:
        with contextlib.suppress(NodeGone, TimeoutError):
            async with asyncio.timeout(_OWNER_PATIENCE_S):
                answer = await self._peers.ask(owner, p.TraceObjects(list(lists.values())))
            for index, found in zip(lists, answer.traces, strict=True):
                traces[index].demands |= found.demands
                traces[index].leases |= found.leases
                traces[index].runners |= found.runners
                traces[index].elsewhere |= found.elsewhere

    async def _answer(self, question: p.TraceObjects) -> p.Answer:
        return p.Answer(traces=trace_each(self._objects, question.lists))


def _awaited(trace: p.Trace, untimed: bool) -> Awaited | None:
    if not (trace.demands or trace.leases):
        return None
    return Awaited(
        demand_ids=sorted(trace.demands)[:_MAX_REPORTED],
        lease_ids=sorted(trace.leases)[:_MAX_REPORTED],
        untimed=untimed,
    )
