"""Runs a timed workload on a simulated cluster, for `roost simulate`.

Each job is a driver on the head. Each entry of tasks is one backlog there, and each copy of a group
is one placement group, which is removed when its time is up.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from roost.core.decide import Input, PartialReport, decide
from roost.core.explain.explainer import Explainer
from roost.core.feasibility.reasons import wait_reasons
from roost.core.model.errors import InvalidInput
from roost.core.model.reasons import Outlook, Wording
from roost.core.model.spec import ClusterSpec
from roost.core.model.workload import (
    MAX_TIMED_RUNS,
    TimedEntry,
    WorkloadGroups,
    WorkloadJob,
    WorkloadTasks,
)
from roost.core.state.demands import Ask, GroupAsk
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call, EndJob
from roost.internal.events_pb2 import Batch, GroupPlaced, LoggedReason
from roost.internal.notices_pb2 import LeaseNotice, NodeBatch
from roost.simulation.outcome import NeverRan, Outcome, WorkRun
from roost.simulation.pacing import EffortBudget
from roost.simulation.raylet import VirtualRaylet, VirtualTasks
from roost.simulation.timed_cluster import HEAD_ID, MAX_NODES, Phase, TimedCluster

# The reason of work that the GCS refused, and that so never waited.
REFUSED = "REFUSED"


def simulate(
    spec: ClusterSpec,
    entries: Sequence[TimedEntry],
    launch_ms: Mapping[str, int],
    until_ms: int | None = None,
    paced: bool = True,
) -> Outcome:
    """Run a workload until nothing more can happen, or else exactly until a time.

    `launch_ms` says how long the nodes of each type take to join. Those of others take no time.
    Unless the run is `paced`, no step is left out, however long that takes.
    """
    if (minimum := sum(bounds.minimum for bounds in spec.bounds.values())) > MAX_NODES:
        raise InvalidInput(
            f"the cluster has at least {minimum:,} workers, and a simulation at most {MAX_NODES:,}"
        )
    for name, takes_ms in launch_ms.items():
        if takes_ms > spec.launch_timeout_ms:
            raise InvalidInput(
                f"node type {name} takes {takes_ms / 1000:g} s to launch, so every launch would "
                f"time out: raise provider.launch_timeout_s from {spec.launch_timeout_ms / 1000:g}"
            )
    return _WorkloadRun(spec, launch_ms, entries, paced).outcome(until_ms)


class _Stint(NamedTuple):
    """The runs of one task or group since it last started, and how long they take if left alone."""

    runs: list[WorkRun]
    takes_ms: int | None


@dataclass(eq=False)
class _Progress:
    """How far one entry has come."""

    id: str
    entry: TimedEntry
    job_id: str
    started: int = 0
    # The ids of its groups that wait, each with the number of its copy.
    waiting_groups: dict[str, int] = field(default_factory=dict)
    # Its tasks that gave way, and wait to start again before the others.
    stopped_tasks: deque[_Stint] = field(default_factory=deque)


class _EntryTasks(VirtualTasks):
    """The tasks of one entry, which were all submitted at one time."""

    def oldest_submitted_us(self) -> int | None:
        return self.submitted_us[0] if self.queued else None


class _Head(VirtualRaylet):
    """The home of all tasks. It tells the run of each that starts, and reports only changes."""

    def __init__(self, info: types.NodeInfo, run: "_WorkloadRun") -> None:
        super().__init__(info)
        self._run = run
        self.changed: set[str] = set()
        # By lease id: the notice of its grant.
        self._grants: dict[int, LeaseNotice] = {}

    def partial_report(self) -> PartialReport:
        ids, self.changed = sorted(self.changed), set()
        report = self.report_on(ids, ()).node
        report.pinned = True
        for id in ids:
            if not (self.tasks[id].queued or self.tasks[id].running):
                del self.tasks[id]
        return PartialReport(report, frozenset(ids))

    def end_job(self, job_id: str) -> None:
        """Do nothing, as a job ends only after all of its tasks."""

    def _lease(self, lease: LeaseNotice, now_ms: int) -> None:
        if lease.HasField("job"):
            self._grants[lease.id] = lease
        else:
            self._grants.pop(lease.id, None)
        if tasks := self.tasks.get(lease.demand_id):
            self.changed.add(lease.demand_id)
            if lease.id in tasks.running and lease.id not in self._grants:
                self._run.task_stopped(lease)
        super()._lease(lease, now_ms)

    def _start_task(self, tasks: VirtualTasks, lease_id: int, now_ms: int) -> None:
        if tasks.queued:
            super()._start_task(tasks, lease_id, now_ms)
            self._run.task_started(self._grants[lease_id])


class _WorkloadRun(TimedCluster):
    """A timed cluster with a workload, which notes what becomes of each task and group."""

    _head: _Head

    def __init__(
        self,
        spec: ClusterSpec,
        launch_ms: Mapping[str, int],
        entries: Sequence[TimedEntry],
        paced: bool,
    ) -> None:
        super().__init__(spec, launch_ms, len(entries) if paced else None)
        self._entries = entries
        self._job_ids: dict[WorkloadJob, str] = {}
        # By job id: its tasks and groups that have yet to end or be withdrawn.
        self._unfinished: Counter[str] = Counter()
        # By the id of a backlog or a group, from its arrival.
        self._progress: dict[str, _Progress] = {}
        self._runs: list[WorkRun] = []
        # By the id of a task's lease, or of a group: what runs, and the groups that gave way.
        self._running: dict[int | str, _Stint] = {}
        self._stopped_groups: dict[str, _Stint] = {}
        self._never_ran: list[NeverRan] = []
        self._reason_budget = EffortBudget(len(entries))
        self._last_reasons: dict[tuple[str, Ask | GroupAsk], LoggedReason] = {}

    def outcome(self, until_ms: int | None) -> Outcome:
        """Run the whole workload, and return what happened."""
        self.start()
        arrivals: dict[int, list[_Progress]] = {}
        withdrawals: dict[int, list[_Progress]] = {}
        for index, entry in enumerate(self._entries):
            job_id = self._job_ids.setdefault(entry.job, f"job-{len(self._job_ids)}")
            self._unfinished[job_id] += entry.work.times
            progress = _Progress(f"entry-{index}", entry, job_id)
            arrivals.setdefault(entry.at_ms, []).append(progress)
            if entry.patience_ms is not None:
                withdrawals.setdefault(entry.at_ms + entry.patience_ms, []).append(progress)
        for time_ms, due in arrivals.items():
            self.at(time_ms, Phase.ARRIVE, partial(self._arrive, due))
        for time_ms, due in withdrawals.items():
            self.at(time_ms, Phase.WITHDRAW, partial(self._withdraw, due))
        self.run(until_ms)
        self.now_ms = end_ms = self.last_change_ms if until_ms is None else until_ms
        self._note_never_ran([each for due in arrivals.values() for each in due], None)
        outcome = self.follower.outcome(end_ms)
        outcome.runs, outcome.never_ran, outcome.paced = self._runs, self._never_ran, self.paced
        return outcome

    def new_raylet(self, info: types.NodeInfo) -> VirtualRaylet:
        if not info.head:
            return super().new_raylet(info)
        self._head = _Head(info, self)
        return self._head

    def report_of(self, id: str) -> Input:
        return self._head.partial_report() if id == HEAD_ID else super().report_of(id)

    def append(self, batch: Batch) -> None:
        super().append(batch)
        for event in batch.events:
            if event.HasField("group_placed"):
                self._group_placed(event.group_placed)
            elif event.HasField("group_yielded"):
                self._stopped_groups[event.group_yielded.id] = self._stop(event.group_yielded.id)

    def notify(self, raylet: VirtualRaylet, batch: NodeBatch) -> None:
        refused = []
        if raylet is self._head:
            ids = (notice.backlog_refused.id for notice in batch.notices)
            refused = [(id, raylet.tasks[id].queued) for id in ids if id in raylet.tasks]
        super().notify(raylet, batch)
        for id, times in refused:
            self._refused(self._progress[id], times, raylet.tasks[id].refusal)
            self._tasks_changed(id)

    def review(self) -> None:
        # Which tasks have begun matters only to a review, so the head has not said so yet.
        if self._head.changed:
            self.to_report[HEAD_ID] = None
            self.settle()
        super().review()

    def _arrive(self, due: list[_Progress]) -> None:
        """Submit some entries in one turn, so that earlier ones are older."""
        inputs: list[Input] = []
        for job_id, job in {each.job_id: each.entry.job for each in due}.items():
            if job_id not in self.state.jobs.live:
                spec = types.JobSpec(id=job_id, name=job.name, home_id=HEAD_ID, queue=job.queue)
                spec.max_resources.update(job.cap)
                inputs.append(Call(start_job=spec))
        for progress in due:
            self.note_work()
            work = progress.entry.work
            if isinstance(work, WorkloadTasks):
                inputs.append(self._submit_tasks(progress, work))
            else:
                inputs += self._create_groups(progress, work)
        if self._head.changed:
            inputs.append(self._head.partial_report())
        decision = decide(self.state, inputs, self.now_ms)
        self.review_due = True
        self.store(decision)
        for position, refusal in decision.refusals.items():
            call = inputs[position]
            if not isinstance(call, Call) or not (id := call.create_group.id):
                raise InvalidInput(refusal.message)
            del self._progress[id].waiting_groups[id]
            self._refused(self._progress[id], 1, refusal.message)

    def _submit_tasks(self, progress: _Progress, work: WorkloadTasks) -> Input:
        task_class = types.TaskClass(
            job_id=progress.job_id,
            shape=work.shape.to_proto(),
            priority=progress.entry.priority,
            preemptible=progress.entry.preemptible,
        )
        self._progress[progress.id] = progress
        self._head.tasks[progress.id] = _EntryTasks(
            work.name, task_class, queued=work.times, submitted_us=[self._stamp()]
        )
        self._head.changed.add(progress.id)
        return self._head.partial_report()

    def _create_groups(self, progress: _Progress, work: WorkloadGroups) -> Iterator[Input]:
        bundles = [bundle.to_proto() for bundle in work.bundles]
        for copy in range(work.times):
            id = f"{progress.id}.{copy}"
            self._progress[id], progress.waiting_groups[id] = progress, copy
            spec = types.GroupSpec(
                id=id,
                job_id=progress.job_id,
                name=work.name,
                # The copies share a name, which a namespace has only once.
                namespace=id,
                bundles=bundles,
                strategy=work.strategy,
                priority=progress.entry.priority,
                preemptible=progress.entry.preemptible,
                submitted_us=self._stamp(),
            )
            yield Call(create_group=spec)

    def _stamp(self) -> int:
        """Return a time of submission that is later than those of all earlier entries."""
        return self.now_ms * 1000 + self.work_events

    def task_started(self, grant: LeaseNotice) -> None:
        progress = self._progress[grant.demand_id]
        work = progress.entry.work
        if isinstance(work, WorkloadTasks):
            run = WorkRun(work.name, work.shape, progress.entry.at_ms, self.now_ms)
            run.node_id, run.devices = grant.node_id, _devices(grant.devices)
            stopped = progress.stopped_tasks.popleft() if progress.stopped_tasks else None
            if (end_ms := self._start(progress, grant.id, [run], stopped)) is not None:
                self.at(end_ms, Phase.END, partial(self._end_task, progress, grant.id, run))

    def task_stopped(self, lease: LeaseNotice) -> None:
        self._progress[lease.demand_id].stopped_tasks.append(self._stop(lease.id))
        self._tasks_changed(lease.demand_id)

    def _group_placed(self, event: GroupPlaced) -> None:
        progress, runs = self._progress[event.id], []
        stopped, shapes = (
            self._stopped_groups.pop(event.id, None),
            self.state.groups[event.id].bundles,
        )
        copy = stopped.runs[0].copy if stopped else progress.waiting_groups.pop(event.id)
        for placed in event.bundles:
            entry = progress.entry
            run = WorkRun(entry.work.name, shapes[placed.index], entry.at_ms, self.now_ms)
            run.node_id, run.devices = placed.node_id, _devices(placed.devices)
            run.copy, run.bundle = copy, placed.index
            runs.append(run)
        if (end_ms := self._start(progress, event.id, runs, stopped)) is not None:
            self.at(end_ms, Phase.END, partial(self._end_group, event.id, runs))

    def _start(
        self, progress: _Progress, key: int | str, runs: list[WorkRun], stopped: _Stint | None
    ) -> int | None:
        """Note the start of a stopped task or group or else the next, and return when it ends."""
        self.note_work()
        for run in runs:
            run.queue = progress.entry.job.queue
        self._runs += runs
        if len(self._runs) > MAX_TIMED_RUNS:
            raise InvalidInput(f"a simulation starts at most {MAX_TIMED_RUNS:,} tasks and bundles")
        if stopped is None:
            takes_ms = progress.entry.duration_ms(progress.started)
            progress.started += 1
        else:
            takes_ms, stopped_ms = stopped.takes_ms, stopped.runs[0].end_ms or 0
            if takes_ms is not None and progress.entry.resumes:
                takes_ms -= stopped_ms - stopped.runs[0].start_ms
            for run in runs:
                run.is_rerun, run.arrived_ms = True, stopped_ms
        self._running[key] = _Stint(runs, takes_ms)
        return None if takes_ms is None else self.now_ms + takes_ms

    def _stop(self, key: int | str) -> _Stint:
        """Note that a task or group has given way, and return it."""
        self.note_work()
        stint = self._running.pop(key)
        for run in stint.runs:
            run.end_ms, run.preempted = self.now_ms, True
        return stint

    def _end_task(self, progress: _Progress, lease_id: int, run: WorkRun) -> None:
        if run.preempted:
            return
        del self._running[lease_id]
        run.end_ms = self.now_ms
        self._head.finish_task(self._head.tasks[progress.id], lease_id, self.now_ms)
        self._tasks_changed(progress.id)
        self._finished(progress, 1)

    def _end_group(self, id: str, runs: list[WorkRun]) -> None:
        if runs[0].preempted:
            return
        del self._running[id]
        for run in runs:
            run.end_ms = self.now_ms
        self.inputs.append(Call(remove_group=id))
        self._finished(self._progress[id], 1)

    def _withdraw(self, due: list[_Progress]) -> None:
        """Withdraw whatever has not started of some entries."""
        self._note_never_ran(due, self.now_ms)
        for progress in due:
            if not (times := self._waiting(progress)):
                continue
            if tasks := self._head.tasks.get(progress.id):
                tasks.queued -= times
                self._tasks_changed(progress.id)
            self.inputs += (Call(remove_group=id) for id in progress.waiting_groups)
            progress.waiting_groups.clear()
            self._finished(progress, times)

    def _refused(self, progress: _Progress, times: int, words: str) -> None:
        entry = progress.entry
        reason = LoggedReason(code=REFUSED, outlook=Outlook.NEVER, detail=words)
        self._never_ran.append(_never_ran(entry, times, self.now_ms, reason))
        self._finished(progress, times)

    def _tasks_changed(self, id: str) -> None:
        self._head.changed.add(id)
        self.to_report[HEAD_ID] = None

    def _finished(self, progress: _Progress, times: int) -> None:
        """Note that some of a job's work is over. The job ends once the GCS has heard of it all."""
        self.note_work()
        self._unfinished[id := progress.job_id] -= times
        if not self._unfinished[id]:
            end = Call(end_job=EndJob(id=id))
            self.at(self.now_ms, Phase.LEAVE, lambda: self.inputs.append(end))

    def _waiting(self, progress: _Progress) -> int:
        """Return how many of an entry's tasks or groups wait for their first start."""
        tasks = self._head.tasks.get(progress.id)
        return tasks.queued - len(progress.stopped_tasks) if tasks else len(progress.waiting_groups)

    def _note_never_ran(self, entries: list[_Progress], withdrawn_ms: int | None) -> None:
        """Note what still waits of some entries, with its reason.

        A run too large to ask each time gives equal work in one queue the last reason found, and
        has words only for what can never run.
        """
        state, reasons = self.state, None
        explainer = Explainer(state, self.now_ms)
        in_full = withdrawn_ms is None or self._reason_budget.allows(self.work_events)
        for progress in entries:
            id = next(reversed(progress.waiting_groups), progress.id)
            if not (times := self._waiting(progress)) or not (demand := state.demand(id)):
                continue
            key = progress.entry.job.queue, demand.ask
            self.paced |= not in_full
            reason = None if in_full else self._last_reasons.get(key)
            if reason is None:
                if reasons is None:
                    reasons = wait_reasons(state, self.now_ms)
                    if in_full:
                        self._reason_budget.spend(state)
                found = reasons[id][-1]
                is_never = found.outlook is Outlook.NEVER
                brief = explainer.explain(found) if is_never else found.logged(Wording(""))
                reason = explainer.explain(found) if in_full else brief
                self._last_reasons[key] = brief
            self._never_ran.append(_never_ran(progress.entry, times, withdrawn_ms, reason))


def _never_ran(
    entry: TimedEntry, times: int, withdrawn_ms: int | None, reason: LoggedReason
) -> NeverRan:
    return NeverRan(entry.work.name, times, entry.at_ms, withdrawn_ms, reason, entry.job.queue)


def _devices(shares: Sequence[types.DeviceShare]) -> list[tuple[str, int]]:
    return [(share.resource, share.index) for share in shares]
