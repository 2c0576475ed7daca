"""Reads from a real cluster's log what work came when, so that it can be run again elsewhere.

The log has no tasks, only how many each backlog has and its leases. So a rise in that count is
taken as arrivals, and a fall as the end of the oldest that run. Tasks that began and ended between
two reports count as part of their neighbours, which keeps the time that resources were held exact.
An actor, a job's command and a group are each followed as a backlog of one.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from roost.core.bill.payers import payer_of
from roost.core.fold import apply_batch
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, MEMORY
from roost.core.model.shapes import Shape
from roost.core.model.states import GroupState
from roost.core.model.workload import (
    MAX_TIMED_RUNS,
    TimedEntry,
    WorkloadGroups,
    WorkloadJob,
    WorkloadTasks,
)
from roost.core.state.demands import Backlog, Demand, Group, LeaseDemand
from roost.history.log_source import LogSource
from roost.internal.events_pb2 import Batch, LoggedReason
from roost.simulation.outcome import LogFollower, NeverRan, Outcome, WorkRun

_LEASE_EVENTS = ("lease_granted", "lease_lent", "lease_revoked", "lease_ended")
_DEMAND_EVENTS = ("backlog_", "actor_", "job_", "group_", "reason_")

_Mover = Callable[[WorkloadJob], WorkloadJob]


class Recording(NamedTuple):
    """The work in a log, and what really became of it."""

    entries: list[TimedEntry]
    real: Outcome
    # By node type: the median time from a launch until the node joined.
    launch_ms: dict[str, int]
    # True if `request_resources` was called, which is not replayed.
    has_requests: bool


def read_recording(source: LogSource, moved: _Mover = lambda job: job) -> Recording:
    """Return the work of a whole log. What ran at its start arrives at time 0.

    `moved` gives each job the queue that it is to run in. Its real waits count for that queue too,
    so that the two runs can be compared.
    """
    return _LogReader(source, moved).recording()


@dataclass(eq=False)
class _Burst:
    """The tasks of one demand that arrived together."""

    work: WorkloadTasks | WorkloadGroups
    at_ms: int
    waiting: int
    # The runs of each task or group that has started.
    started: list[list[WorkRun]] = field(default_factory=list)
    never_ran: list[NeverRan] = field(default_factory=list)


@dataclass(eq=False)
class _Followed:
    """One demand of the log, and which of its tasks wait and run."""

    demand: Demand
    job: WorkloadJob
    bursts: list[_Burst] = field(default_factory=list)
    queue: deque[_Burst] = field(default_factory=deque)
    waiting: int = 0
    running: deque[list[WorkRun]] = field(default_factory=deque)
    # The ids of its leases whose tasks wait for other work, and hold nothing scarce meanwhile.
    lent: set[int] = field(default_factory=set)
    reason: LoggedReason = field(default_factory=LoggedReason)


class _LogReader:
    """Folds a log, and follows each demand that takes resources from nodes."""

    def __init__(self, source: LogSource, moved: _Mover) -> None:
        self._source, self._start_ms, self._moved = source, source.first_ms, moved
        self._state = source.start(self._start_ms)
        self._follower = LogFollower(self._state, self._start_ms)
        self._live: dict[str, _Followed] = {}
        self._all: list[_Followed] = []
        self._runs: list[WorkRun] = []
        self._launches_ms: dict[str, list[int]] = {}
        self._has_requests = bool(self._state.floors)
        self._now_ms = 0

    def recording(self) -> Recording:
        state = self._state
        ids = [*state.jobs.live, *state.backlogs, *state.actors.live, *state.groups.live]
        for demand in sorted(filter(None, map(state.demand, ids)), key=lambda each: each.age):
            self._follow(demand.id, cut_short=False)
        for batch in self._source.batches(state.sequence):
            self._apply(batch)
        for followed in self._live.values():
            self._give_up(followed, followed.waiting, None)
        real = self._follower.outcome(max(self._source.last_ms - self._start_ms, self._now_ms))
        real.runs = self._runs
        real.never_ran = [n for f in self._all for burst in f.bursts for n in burst.never_ran]
        entries = [entry for followed in self._all for entry in _entries(followed)]
        entries.sort(key=lambda entry: entry.at_ms)
        launch_ms = {name: median_low(each) for name, each in self._launches_ms.items()}
        return Recording(entries, real, launch_ms, self._has_requests)

    def _apply(self, batch: Batch) -> None:
        """Fold a batch, and follow the demands that it names."""
        state = self._state
        apply_batch(state, batch)
        self._follower.note(batch)
        self._now_ms = max(batch.time_ms - self._start_ms, self._now_ms)
        cut_short: dict[str, bool] = {}
        for event in batch.events:
            kind = event.WhichOneof("kind") or ""
            body = getattr(event, kind)
            if kind in _LEASE_EVENTS:
                lease = state.leases.get(body.id) or state.ended_leases[body.id]
                cut_short.setdefault(lease.demand_id, False)
                if followed := self._live.get(lease.demand_id):
                    followed.lent.add(lease.id)
            elif kind.startswith(_DEMAND_EVENTS):
                cut_short[body.id] = kind == "backlog_ended" and body.HasField("cause")
            elif kind == "node_joined" and (instance := state.instances.get(body.instance_id)):
                took_ms = state.time_ms - instance.launched_ms
                self._launches_ms.setdefault(instance.node_type.name, []).append(took_ms)
            self._has_requests |= kind == "floor_set" and bool(body.shapes)
        for id, is_cut_short in cut_short.items():
            self._follow(id, is_cut_short)

    def _follow(self, id: str, cut_short: bool) -> None:
        """Turn the change in a demand's counts into ends, arrivals and starts."""
        demand, followed = self._state.demand(id), self._live.get(id)
        if followed is None:
            if demand is None or not _takes_from_nodes(demand):
                return
            followed = self._live[id] = _Followed(demand, self._moved(self._job_of(demand)))
            followed.lent.update(demand.leases if isinstance(demand, LeaseDemand) else ())
            self._all.append(followed)
        if demand and demand.reasons:
            followed.reason = demand.reasons[-1]
        wanted, running = self._counts(followed) if demand is followed.demand else (0, 0)
        had_run = len(followed.running)
        fewer = followed.waiting + had_run - wanted
        # A task that has lost its lease ends here, and what is left of it arrives again.
        for _ in range(max(min(fewer, had_run), had_run - running)):
            for run in followed.running.popleft():
                run.end_ms = self._now_ms
        more = wanted - followed.waiting - len(followed.running)
        if more > 0:
            burst = _Burst(_work_of(followed.demand), self._now_ms, more)
            followed.bursts.append(burst)
            followed.queue.append(burst)
            followed.waiting += more
        elif cut_short or not had_run:
            self._give_up(followed, -more, self._now_ms)
        else:
            self._take(followed, -more)
        for burst, times in self._take(followed, running - len(followed.running)):
            for _ in range(times):
                self._start(followed, burst)
        if demand is not followed.demand:
            del self._live[id]

    def _counts(self, followed: _Followed) -> tuple[int, int]:
        """Return how many tasks a live demand has, and how many of them run."""
        demand = followed.demand
        if isinstance(demand, Group):
            is_live = demand.state is not GroupState.REMOVED
            return is_live, is_live and demand.state is GroupState.CREATED
        if not isinstance(demand, LeaseDemand):
            return 0, 0
        lends_all = all(name in (CPU, MEMORY) for name, _ in demand.ask.to_run.amounts)
        leases = self._state.leases
        followed.lent = {
            id for id in followed.lent if lends_all and id in demand.leases and leases[id].lent
        }
        held, lent = len(demand.leases), len(followed.lent)
        wanted = demand.wanted if isinstance(demand, Backlog) else demand.unmet + held
        return max(wanted - lent, 0), max(min(wanted, held) - lent, 0)

    def _take(self, followed: _Followed, times: int) -> list[tuple[_Burst, int]]:
        """Take a demand's oldest tasks that wait, and return how many came from each burst."""
        taken = []
        while times > 0:
            burst = followed.queue[0]
            taken.append((burst, some := min(times, burst.waiting)))
            times, burst.waiting = times - some, burst.waiting - some
            followed.waiting -= some
            if not burst.waiting:
                followed.queue.popleft()
        return taken

    def _give_up(self, followed: _Followed, times: int, withdrawn_ms: int | None) -> None:
        for burst, some in self._take(followed, times):
            never = NeverRan(
                burst.work.name,
                some,
                burst.at_ms,
                withdrawn_ms,
                followed.reason,
                followed.job.queue,
            )
            burst.never_ran.append(never)

    def _start(self, followed: _Followed, burst: _Burst) -> None:
        work = burst.work
        if isinstance(work, WorkloadTasks):
            runs = [WorkRun(work.name, work.shape, burst.at_ms, self._now_ms)]
        else:
            runs = [
                WorkRun(work.name, shape, burst.at_ms, self._now_ms, bundle=index)
                for index, shape in enumerate(work.bundles)
            ]
        for run in runs:
            run.queue = followed.job.queue
        burst.started.append(runs)
        followed.running.append(runs)
        self._runs += runs
        if len(self._runs) > MAX_TIMED_RUNS:
            raise InvalidInput(
                f"the export passes the limit of {MAX_TIMED_RUNS:,} tasks and bundles in a "
                "simulation"
            )

    def _job_of(self, demand: Demand) -> WorkloadJob:
        """Return the job that the bill charges for a demand."""
        payer = payer_of(self._state, demand.id)
        job = self._state.jobs.get(payer.id)
        cap = tuple(sorted(job.spec.max_resources.items())) if job else ()
        return WorkloadJob(payer.name, demand.queue, cap, payer.id)


def _takes_from_nodes(demand: Demand) -> bool:
    """False for work that asks for nothing, and for work in a bundle, which its group holds."""
    if isinstance(demand, LeaseDemand):
        return bool(demand.ask.to_run.amounts) and not demand.ask.bundle
    return isinstance(demand, Group)


def _work_of(demand: Demand) -> WorkloadTasks | WorkloadGroups:
    name = demand.name or demand.title
    if isinstance(demand, Group):
        return WorkloadGroups(name, tuple(map(_unpinned, demand.bundles)), demand.strategy)
    ask = (demand.fallback or demand.ask) if isinstance(demand, LeaseDemand) else None
    return WorkloadTasks(name, _unpinned(ask.to_run) if ask else Shape())


def _unpinned(shape: Shape) -> Shape:
    """Drop a selector that names nodes, as another run has other nodes."""
    return Shape(shape.amounts) if shape.wanted_nodes else shape


def _entries(followed: _Followed) -> Iterator[TimedEntry]:
    """Yield an entry for the tasks of each burst that ran, and others for those that did not.

    Those are taken to last as long as the demand's others did, or else as long as they waited.
    """
    firsts = [runs[0] for burst in followed.bursts for runs in burst.started]
    known_ms = [run.end_ms - run.start_ms for run in firsts if run.end_ms is not None]
    usual_ms = median_low(known_ms) if known_ms else None
    for burst in followed.bursts:
        entry = TimedEntry(burst.work, followed.job, burst.at_ms, priority=followed.demand.priority)
        entry = entry._replace(preemptible=followed.demand.preemptible)
        if burst.started:
            runs = (each[0] for each in burst.started)
            takes_ms = tuple(None if r.end_ms is None else r.end_ms - r.start_ms for r in runs)
            work = burst.work._replace(times=len(takes_ms))
            yield entry._replace(work=work, durations_ms=takes_ms)
        for never in burst.never_ran:
            waited_ms = None if never.withdrawn_ms is None else never.withdrawn_ms - burst.at_ms
            yield entry._replace(
                work=burst.work._replace(times=never.times),
                durations_ms=(waited_ms if usual_ms is None else usual_ms,),
                patience_ms=waited_ms,
            )
