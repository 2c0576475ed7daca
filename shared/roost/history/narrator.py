"""Turns each event of the log into lines of a story, with names in place of ids.

`story` feeds it the batches, and picks from the lines. `_NARRATORS` names every kind of event, as
told or as silent, and this module fails at import if one is missing.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import ActorFailure, gave_way
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.phrases import counted, duration, listed
from roost.core.model.quantities import format_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec
from roost.core.model.states import JobState
from roost.core.state.cluster import State
from roost.core.state.demands import Backlog, Floor, Job
from roost.history.story_lines import (
    CLUSTER,
    Narration,
    RoutineStep,
    StoryLine,
    reason_key,
    waiting_line,
)
from roost.history.subjects import StorySubject, Subjects
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause

# An export leaves out a cause's free text, so a line itself says which of these failures it was.
_FAILURE_CLAUSES: dict[str, str] = {
    ActorFailure.ACTOR_INIT_FAILED: ", as its constructor raised an error",
    ActorFailure.ENVIRONMENT_FAILED: ", as its runtime environment could not be set up",
    ActorFailure.OUT_OF_MEMORY: ", for lack of memory",
}
_STOPPED = "was stopped, and waits to start again"


class Narrator:
    """Narrates the batches that follow a state. Give it each one in order, as it remembers."""

    def __init__(self, state: State) -> None:
        self.subjects = Subjects(state)
        self._batch = events.Batch()

    @property
    def _now_ms(self) -> int:
        """The batch's time on the steady clock, which gives true durations."""
        return self._batch.time_ms - self._batch.clock_offset_ms

    def narrate(self, batch: events.Batch) -> Iterator[tuple[str, Narration]]:
        """Yield the lines and routine steps of a batch, each with the kind of its event."""
        self._batch = batch
        # One report may show a task's crash and the end of its backlog, and the batch may then have
        # them in the wrong order. So leases that were lost under a task are told first.
        for event in sorted(batch.events, key=lambda event: not event.lease_ended.task_name):
            kind = event.WhichOneof("kind") or ""
            self.subjects.register(kind, event)
            if kind in _NARRATORS:
                for narration in _NARRATORS[kind](self, getattr(event, kind)):
                    yield kind, narration

    def _spec_applied(self, message: types.ClusterSpec) -> Iterator[Narration]:
        spec = ClusterSpec.from_proto(message)
        limits = [
            f"{name} is suspended"
            if spec.types[name].suspended
            else f"{name} has {_worker_range(bounds.minimum, bounds.maximum)} workers"
            for name, bounds in spec.bounds.items()
            if name != spec.head_type or bounds.maximum
        ]
        cap = "unlimited" if spec.max_workers == MAX_WORKERS else f"{spec.max_workers:,}"
        verb = "started" if self._batch.sequence == 1 else "took a new file"
        yield StoryLine(CLUSTER, f"{verb}: {listed([f'max_workers is {cap}', *limits])}")

    def _autoscaler_changed(self, event: events.AutoscalerChanged) -> Iterator[Narration]:
        yield StoryLine(CLUSTER, "has an autoscaler again" if event.up else "lost its autoscaler")

    def _node_joined(self, info: types.NodeInfo) -> Iterator[Narration]:
        offered = format_amounts(sorted(info.resources.items())) if info.resources else "nothing"
        instance = self.subjects[info.instance_id]
        words = f"joined{self._end_wait(instance, 'starting for')}, and offers {offered}"
        yield StoryLine(self.subjects[info.id], words, others=self._earmarked_demands(instance))
        instance.earmarked_for = []

    def _node_refused(self, event: events.Ended) -> Iterator[Narration]:
        """Tell that a node was refused, or that a dead one was told that it has left."""
        if node := self.subjects.by_id.get(event.id):
            # A dead node sent a report: it had only been paused, or a new leader read it again.
            yield StoryLine(
                node,
                "was told that it has left",
                cause_words(event.cause),
                minor=True,
                repeat_key="left",
            )
        else:
            unknown = StorySubject(event.id, "node", "", "a node")
            yield StoryLine(
                unknown,
                "was refused",
                cause_words(event.cause),
                repeat_key=cause_words(event.cause),
            )

    def _drain_started(self, event: events.DrainStarted) -> Iterator[Narration]:
        left = duration(event.deadline_ms - self._now_ms)
        deadline = f", with {left} for its work" if event.HasField("deadline_ms") else ""
        yield StoryLine(
            self.subjects[event.id], f"began to drain{deadline}", cause_words(event.cause)
        )

    def _drain_called_off(self, event: events.Ended) -> Iterator[Narration]:
        yield StoryLine(self.subjects[event.id], "stays after all", cause_words(event.cause))

    def _move_planned(self, move: events.Move) -> Iterator[Narration]:
        """Tell of a move's first plan. The later ones go with its drains."""
        if move.HasField("drained_ms"):
            return
        nodes = [self.subjects[id] for id in move.node_ids]
        work = [self.subjects[each.demand_id] for each in move.destinations]
        targets = [self.subjects[each.target_id] for each in move.destinations]
        beside = f" with {_titles(nodes[1:])}" if nodes[1:] else ""
        saving = f"${move.saving_micros / MICROS:,.2f} an hour" if move.saving_micros else "nodes"
        words = f"is to be emptied{beside} to save {saving}"
        detail = f"{_titles(work)} can run on {_titles(targets)}"
        yield StoryLine(nodes[0], words, detail, others=(*nodes[1:], *work, *targets))

    def _move_ended(self, event: events.Ended) -> Iterator[Narration]:
        if event.HasField("cause"):
            yield StoryLine(self.subjects[event.id], "is not emptied", cause_words(event.cause))

    def _node_died(self, event: events.Ended) -> Iterator[Narration]:
        yield StoryLine(self.subjects[event.id], "left the cluster", cause_words(event.cause))

    def _instance_launched(self, event: events.InstanceLaunched) -> Iterator[Narration]:
        instance = self.subjects[event.id]
        instance.waiting_since_ms = self._now_ms
        other = "work that has ended" if event.earmarks else "a minimum or a request for resources"
        other = "work that costs more where it runs" if event.for_move else other
        purpose = self._earmark(instance, event.earmarks) or other
        words = f"of type {event.node_type} was launched for {purpose}"
        yield StoryLine(instance, words, others=self._earmarked_demands(instance))

    def _instance_earmarked(self, event: events.InstanceEarmarked) -> Iterator[Narration]:
        instance = self.subjects[event.id]
        before = set(instance.earmarked_for)
        purpose = self._earmark(instance, event.earmarks)
        if purpose and set(instance.earmarked_for) - before:
            yield StoryLine(
                instance, f"is now for {purpose}", "", self._earmarked_demands(instance), minor=True
            )

    def _instance_stopping(self, event: events.Ended) -> Iterator[Narration]:
        instance = self.subjects[event.id]
        # If its node had joined, that node's own line says as much, so this one is minor.
        joined = instance.waiting_since_ms is None and not instance.earmarked_for
        yield StoryLine(
            instance,
            "is being stopped",
            cause_words(event.cause),
            self._earmarked_demands(instance),
            joined,
        )

    def _instance_delayed(self, event: events.Ended) -> Iterator[Narration]:
        what = "is held up" if event.HasField("cause") else "is no longer held up"
        yield StoryLine(self.subjects[event.id], what, cause_words(event.cause))

    def _instance_stop_failed(self, event: events.Ended) -> Iterator[Narration]:
        yield StoryLine(self.subjects[event.id], "could not be stopped", cause_words(event.cause))

    def _instance_ended(self, event: events.Subject) -> Iterator[Narration]:
        yield StoryLine(self.subjects[event.id], "ended", minor=True)

    def _type_backed_off(self, event: events.TypeBackedOff) -> Iterator[Narration]:
        pause = duration(event.retry_at_ms - self._now_ms)
        yield StoryLine(
            CLUSTER, f"launches no {event.node_type} for {pause}", cause_words(event.cause)
        )

    def _job_started(self, spec: types.JobSpec) -> Iterator[Narration]:
        job = self.subjects[spec.id]
        if spec.command:
            job.waiting_since_ms = self._now_ms
            yield StoryLine(job, f"was submitted, and needs {Shape.from_proto(spec.shape)}")
        elif spec.home_id:
            home = self.subjects[spec.home_id]
            how = "began, as a driver" if job.id == spec.id else f"started the driver {spec.name}"
            yield StoryLine(job, f"{how} on {home.title}", others=(home,))

    def _job_ended(self, event: events.JobEnded) -> Iterator[Narration]:
        """Tell how a job ended, or that a submitted job lost one of its drivers."""
        job = self.subjects[event.id]
        if event.cause.code == Cause.DRIVER_RAISED:
            yield from self._job_failed(event)
        elif job.drivers and event.id in job.drivers:
            # A driver that leaves or dies is no news, as its command's end follows.
            if event.state != JobState.ENDED:
                yield StoryLine(
                    job, f"lost its driver {job.drivers[event.id]}", cause_words(event.cause)
                )
        elif job.kind == Job.kind:
            cancelled = event.state == JobState.CANCELLED
            verb = "was cancelled" if cancelled else event.state.lower()
            yield StoryLine(
                job, verb + self._end_wait(job), "" if cancelled else cause_words(event.cause)
            )

    def _job_failed(self, event: events.JobEnded | events.Ended) -> Iterator[Narration]:
        """Tell of a driver's uncaught exception."""
        job = self.subjects[event.id]
        if job.drivers and event.id in job.drivers:
            name = job.drivers[event.id]
            yield StoryLine(job, f"had an exception in its driver {name}", event.cause.text)
        elif job.kind == Job.kind:
            yield StoryLine(job, "failed", cause_words(event.cause))

    def _try_started(self, event: events.TryStarted) -> Iterator[Narration]:
        number = event.try_number
        yield StoryLine(self.subjects[event.job_id], f"began try {number:,}", minor=number == 1)

    def _job_requeued(self, event: events.JobRequeued) -> Iterator[Narration]:
        job = self.subjects[event.id]
        job.waiting_since_ms = self._now_ms
        words = "lost its node before it began, and waits again"
        if gave_way(event.cause):
            words = _STOPPED
        elif event.lost_try > event.retries:
            # Some of its tries gave way, and used no retry.
            words = f"lost try {event.lost_try:,}, and waits again"
        elif event.lost_try:
            words = f"lost try {event.lost_try:,} of {event.retries + 1:,}, and waits again"
        yield StoryLine(job, words, cause_words(event.cause))

    def _floor_set(self, event: events.FloorSet) -> Iterator[Narration]:
        shapes = [f"{each.count:,} x {Shape.from_proto(each.shape)}" for each in event.shapes]
        words = f"asks for {listed(shapes)}" if shapes else "was withdrawn"
        if floor := self.subjects.by_id.get(Floor.id_of(event.job_id)):
            yield StoryLine(floor, words, repeat_key=words)

    def _backlog_changed(self, event: events.BacklogChanged) -> Iterator[Narration]:
        backlog = self.subjects[event.id]
        tasks = backlog.tasks
        if event.HasField("task_class"):
            tasks.origin = self._origin(backlog, event.task_class)
        tasks.update(event)
        yield from _submitted_lines(backlog, tasks.current)
        if tasks.unfinished <= tasks.leases:
            backlog.waiting_since_ms = None

    def _backlog_ended(self, event: events.BacklogEnded) -> Iterator[Narration]:
        """Tell whether its tasks were refused, given up, finished or cut short."""
        backlog = self.subjects[event.id]
        tasks, cause = backlog.tasks, cause_words(event.cause)
        # A report that was on its way when its backlog ended is refused, and stands for no task.
        if backlog.kind != Backlog.kind or tasks.ended:
            return
        tasks.ended = True
        remaining = backlog.as_functions(*tasks.current)
        waited = self._end_wait(backlog) if tasks.unfinished > tasks.leases else ""
        if not (tasks.origin or tasks.functions):
            yield StoryLine(remaining, "was refused", cause, repeat_key=cause)
        elif not cause and tasks.unserved and not tasks.interrupted:
            cause = "it was cancelled, or failed before it could run"
            yield StoryLine(
                remaining,
                f"was given up{waited}",
                cause,
                repeat_key=cause,
                repeat_words="was given up",
            )
        elif not (cause and tasks.unfinished):
            yield from _finished_lines(backlog)
        elif tasks.leases and (tasks.nested or event.count_is_stale):
            # The last count may be out of date. The home of nested tasks takes no part in the
            # ending, and so sends no final count.
            yield StoryLine(remaining, "gave up its leases", cause, repeat_key=f"leases {cause}")
        else:
            yield StoryLine(
                remaining, f"was ended{waited}", cause, repeat_key=cause, repeat_words="was ended"
            )

    def _reason_changed(self, event: events.ReasonChanged) -> Iterator[Narration]:
        demand = self.subjects[event.id]
        tasks = demand.tasks
        # Only for a backlog does a reason start a wait. Other work has events of its own for that.
        if event.reasons and tasks.unfinished > tasks.leases:
            tasks.unserved = not tasks.leases
            if demand.waiting_since_ms is None:
                demand.waiting_since_ms = self._now_ms
        before, demand.reasons = demand.reasons, tuple(map(reason_key, event.reasons))
        for reason in event.reasons:
            if reason_key(reason) not in before:
                yield waiting_line(demand, reason)

    def _preference_dropped(self, event: events.Ended) -> Iterator[Narration]:
        yield StoryLine(
            self.subjects[event.id],
            "gave up its preferred node",
            cause_words(event.cause),
            minor=True,
        )

    def _hold_started(self, event: events.HoldStarted) -> Iterator[Narration]:
        nodes = self._nodes(event.places)
        where = f"on {_titles(nodes)}" if nodes else "under its job's cap"
        words = f"has capacity held for it {where}"
        yield StoryLine(self.subjects[event.id], words, "", nodes, minor=True, repeat_key=words)

    def _hold_ended(self, event: events.HoldEnded) -> Iterator[Narration]:
        words = "lost the capacity held for it"
        yield StoryLine(
            self.subjects[event.id], words, cause_words(event.cause), minor=True, repeat_key=words
        )

    def _preemption_changed(self, event: events.PreemptionChanged) -> Iterator[Narration]:
        victim = self.subjects[event.group_id]
        others: tuple[StorySubject, ...] = ()
        if event.id:
            victim, node = self.subjects.leases[event.id]
            others = (node,)
        if not event.HasField("cause"):
            yield StoryLine(victim, "need not give way after all", "", others, repeat_key="stays")
            return
        why = event.cause.behind
        words = f"was told to give way within {duration(event.deadline_ms - self._now_ms)}"
        others += (self.subjects[why.subject.id],)
        detail = cause_words(why)
        yield StoryLine(
            victim, words, detail, others, repeat_key=detail, repeat_words="was told to give way"
        )

    def _nominations_set(self, event: events.NominationsSet) -> Iterator[Narration]:
        if nodes := self._nodes(place for each in event.nominations for place in each.places):
            words = f"gets what preempted work leaves on {_titles(nodes)}"
            yield StoryLine(self.subjects[event.id], words, "", nodes, minor=True, repeat_key=words)

    def _actor_created(self, spec: types.ActorSpec) -> Iterator[Narration]:
        actor = self.subjects[spec.id]
        actor.waiting_since_ms = self._now_ms
        inputs = "An argument of its constructor is not ready." if spec.awaits_inputs else ""
        yield StoryLine(actor, f"was created{self._origin(actor, spec)}", inputs)

    def _actor_scheduled(self, event: events.Subject) -> Iterator[Narration]:
        actor = self.subjects[event.id]
        words = "has the arguments of its constructor" if actor.awaits_inputs else "ended its pause"
        actor.awaits_inputs = False
        yield StoryLine(actor, words, minor=True)

    def _actor_unscheduled(self, event: events.Subject) -> Iterator[Narration]:
        actor = self.subjects[event.id]
        actor.awaits_inputs = True
        yield StoryLine(actor, "waits for an argument of its constructor", "It has been lost.")

    def _actor_started(self, event: events.Subject) -> Iterator[Narration]:
        yield StoryLine(self.subjects[event.id], "is alive", minor=True)

    def _actor_restarting(self, event: events.ActorStopped) -> Iterator[Narration]:
        actor = self.subjects[event.id]
        actor.waiting_since_ms = self._now_ms
        if gave_way(event.cause):
            yield StoryLine(actor, _STOPPED, cause_words(event.cause))
            return
        pause = ""
        if event.HasField("restart_at_ms"):
            pause = f" after a pause of {duration(event.restart_at_ms - self._now_ms)}"
        yield StoryLine(
            actor,
            f"restarts{pause}{_FAILURE_CLAUSES.get(event.failure, '')}",
            cause_words(event.cause),
        )

    def _actor_died(self, event: events.ActorStopped) -> Iterator[Narration]:
        actor = self.subjects[event.id]
        words = f"died{self._end_wait(actor)}{_FAILURE_CLAUSES.get(event.failure, '')}"
        yield StoryLine(actor, words, cause_words(event.cause))

    def _actor_adopted(self, event: events.ActorAdopted) -> Iterator[Narration]:
        home = self.subjects[event.home_id]
        yield StoryLine(
            self.subjects[event.id], f"now belongs to {home.title}", "", (home,), minor=True
        )

    def _group_created(self, spec: types.GroupSpec) -> Iterator[Narration]:
        group = self.subjects[spec.id]
        group.waiting_since_ms = self._now_ms
        shapes = listed([str(Shape.from_proto(bundle)) for bundle in spec.bundles])
        yield StoryLine(
            group, f"was created{self._by_job(group)}, and needs {shapes} ({spec.strategy})"
        )

    def _group_placed(self, event: events.GroupPlaced) -> Iterator[Narration]:
        group, nodes = self.subjects[event.id], self._nodes(event.bundles)
        group.bundles |= {bundle.index: bundle.node_id for bundle in event.bundles}
        words = f"had {counted(len(event.bundles), 'bundle')} placed on {_titles(nodes)}"
        yield StoryLine(group, words + self._end_wait(group), others=nodes)

    def _group_removed(self, event: events.Ended) -> Iterator[Narration]:
        group = self.subjects[event.id]
        nodes = tuple(self.subjects[id] for id in set(group.bundles.values()))
        group.bundles = {}
        yield StoryLine(group, f"ended{self._end_wait(group)}", cause_words(event.cause), nodes)

    def _group_yielded(self, event: events.Ended) -> Iterator[Narration]:
        group = self.subjects[event.id]
        group.bundles = {}
        if group.waiting_since_ms is None:
            group.waiting_since_ms = self._now_ms
        yield StoryLine(group, "let go of its bundles", cause_words(event.cause))

    def _bundle_freed(self, bundle: types.BundleRef) -> Iterator[Narration]:
        group = self.subjects[bundle.group_id]
        if node_id := group.bundles.pop(bundle.index, ""):
            node = self.subjects[node_id]
            if group.waiting_since_ms is None:
                group.waiting_since_ms = self._now_ms
            # The node's death is logged after all that ends with it.
            deaths = (e.node_died.cause for e in self._batch.events if e.node_died.id == node_id)
            words = f"lost bundle {bundle.index} with {node.title}"
            yield StoryLine(group, words, cause_words(next(deaths, None)), (node,))

    def _lease_granted(self, event: events.LeaseGranted) -> Iterator[Narration]:
        demand, node = self.subjects.leases[event.id]
        if demand.kind == Backlog.kind:
            demand.tasks.leases += 1
            demand.waiting_since_ms, demand.tasks.unserved = None, False
            yield RoutineStep(demand, node)
            return
        devices = listed([f"{share.resource} {share.index}" for share in event.devices])
        words = f"was placed on {node.title}" + (f" ({devices})" if devices else "")
        yield StoryLine(demand, words + self._end_wait(demand), others=(node,))

    def _lease_ended(self, event: events.LeaseChanged) -> Iterator[Narration]:
        """Tell of a crash or a lost lease. A lease that ends in the usual way has no line."""
        demand, node = self.subjects.leases.pop(event.id)
        demand.tasks.lose_lease(event)
        if event.HasField("crash"):
            words = f"had already crashed{_FAILURE_CLAUSES.get(event.crash.failure, '')}"
            yield StoryLine(demand, words, cause_words(event.crash.cause))
        # Only a lease that was lost ends with a cause.
        if event.HasField("cause") and demand.kind == Backlog.kind:
            words = f"lost a lease on {node.title}"
            # A function that is quick to crash may have been in no report of its backlog.
            yield from _submitted_lines(demand, filter(None, [event.task_name]))
            lost = demand.as_functions(event.task_name)
            yield StoryLine(lost, words, cause_words(event.cause), (node,), repeat_key=words)
        elif event.HasField("cause"):
            yield StoryLine(
                node, f"no longer runs {demand.title}", cause_words(event.cause), minor=True
            )

    def _end_wait(self, subject: StorySubject, doing: str = "waiting") -> str:
        """End a subject's wait, and return a clause on its length if that was a second or more."""
        since_ms, subject.waiting_since_ms = subject.waiting_since_ms, None
        waited_ms = 0 if since_ms is None else self._now_ms - since_ms
        return f", after {doing} {duration(waited_ms)}" if waited_ms >= 1000 else ""

    def _by_job(self, demand: StorySubject) -> str:
        """Return a clause that names the job which made a demand, if that is known."""
        job = self.subjects.by_id.get(demand.parent_id)
        return f" by {job.title}" if job else ""

    def _origin(self, demand: StorySubject, wanted: types.TaskClass | types.ActorSpec) -> str:
        """Return the clauses that say who made a demand, what it needs, and in which group."""
        group_id = wanted.bundle.group_id
        inside = f" in {self.subjects[group_id].title}" if group_id else ""
        return f"{self._by_job(demand)}, and needs {Shape.from_proto(wanted.shape)}{inside}"

    def _earmark(self, instance: StorySubject, earmarks: Iterable[types.Earmark]) -> str:
        """Record the demands that an instance is earmarked for, and return their titles."""
        instance.earmarked_for = [earmark.demand_id for earmark in earmarks]
        return _titles(self._earmarked_demands(instance))

    def _earmarked_demands(self, instance: StorySubject) -> tuple[StorySubject, ...]:
        return tuple(filter(None, map(self.subjects.by_id.get, instance.earmarked_for)))

    def _nodes(self, places: Iterable[events.BundlePlaced]) -> tuple[StorySubject, ...]:
        """Return the nodes of some placed bundles, each once."""
        return tuple(self.subjects[id] for id in dict.fromkeys(place.node_id for place in places))


_NARRATORS: dict[str, Callable[[Narrator, Any], Iterator[Narration]]] = for_every_kind(
    {
        "spec_applied": Narrator._spec_applied,
        "autoscaler_changed": Narrator._autoscaler_changed,
        "node_joined": Narrator._node_joined,
        "node_refused": Narrator._node_refused,
        "drain_started": Narrator._drain_started,
        "drain_called_off": Narrator._drain_called_off,
        "node_died": Narrator._node_died,
        "move_planned": Narrator._move_planned,
        "move_ended": Narrator._move_ended,
        "instance_launched": Narrator._instance_launched,
        "instance_earmarked": Narrator._instance_earmarked,
        "instance_stopping": Narrator._instance_stopping,
        "instance_delayed": Narrator._instance_delayed,
        "instance_stop_failed": Narrator._instance_stop_failed,
        "instance_ended": Narrator._instance_ended,
        "type_backed_off": Narrator._type_backed_off,
        "job_started": Narrator._job_started,
        "job_ended": Narrator._job_ended,
        "job_failed": Narrator._job_failed,
        "try_started": Narrator._try_started,
        "job_requeued": Narrator._job_requeued,
        "floor_set": Narrator._floor_set,
        "backlog_changed": Narrator._backlog_changed,
        "backlog_ended": Narrator._backlog_ended,
        "reason_changed": Narrator._reason_changed,
        "preference_dropped": Narrator._preference_dropped,
        "hold_started": Narrator._hold_started,
        "hold_ended": Narrator._hold_ended,
        "nominations_set": Narrator._nominations_set,
        "preemption_started": Narrator._preemption_changed,
        "preemption_called_off": Narrator._preemption_changed,
        "actor_created": Narrator._actor_created,
        "actor_scheduled": Narrator._actor_scheduled,
        "actor_started": Narrator._actor_started,
        "actor_unscheduled": Narrator._actor_unscheduled,
        "actor_restarting": Narrator._actor_restarting,
        "actor_died": Narrator._actor_died,
        "actor_adopted": Narrator._actor_adopted,
        "group_created": Narrator._group_created,
        "group_placed": Narrator._group_placed,
        "group_removed": Narrator._group_removed,
        "group_yielded": Narrator._group_yielded,
        "bundle_freed": Narrator._bundle_freed,
        "lease_granted": Narrator._lease_granted,
        "lease_ended": Narrator._lease_ended,
    },
    # These are silent on purpose. They are too frequent to tell, or another line says as much.
    # No log has `work_observed`.
    ignored="""node_use_changed lease_lent lease_recalled lease_revoked lease_preparing
        lease_blocked launches_deferred job_deleted work_observed""",
)


def _finished_lines(backlog: StorySubject) -> Iterator[Narration]:
    """Yield the end of each of a backlog's functions.

    One that lost a lease is not said to have finished: it may have been run again, have failed, or
    be paused.
    """
    for name in backlog.tasks.functions:
        function = backlog.as_functions(name)
        if name in backlog.tasks.interrupted:
            yield StoryLine(function, "no longer needs a lease", repeat_key="over")
        else:
            yield RoutineStep(function)


def _submitted_lines(backlog: StorySubject, functions: Iterable[str]) -> Iterator[StoryLine]:
    """Yield a line for each of these functions that is new to the backlog."""
    words = f"was submitted{backlog.tasks.origin}"
    for name in backlog.tasks.add_functions(functions):
        yield StoryLine(
            backlog.as_functions(name), words, minor=True, repeat_key=words, repeat_words="came"
        )


def _worker_range(least: int, most: int) -> str:
    return f"{least:,} or more" if most == MAX_WORKERS else f"{least:,} to {most:,}"


def _titles(subjects: Iterable[StorySubject]) -> str:
    return listed(list(dict.fromkeys(subject.title for subject in subjects)))
