"""Stops preemptible work: it warns a victim, and ends it when its grace period is over.

Whoever wants work gone calls `preempt`, and `decide` calls `stop_due` in each turn. The deadline is
in the log, so a new leader keeps it. A victim that leaves early is reported by its host, with the
same cause. Either way the work waits again, and uses no retry or restart.
"""

from roost.core.fold.turn import Turn
from roost.core.model.states import LeaseState
from roost.core.schedule.endings import end_actor, requeue_job, revoke_lease, yield_group
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Group, Job
from roost.core.state.nodes import Lease
from roost.core.state.victims import Victim, leases_inside, victim_with
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event, LeaseChanged, PreemptionChanged


def preempt(turn: Turn, victim: Victim, why: Cause) -> None:
    """Warn a victim for which `may_preempt` is true. `why` says what it gives way for."""
    cause = Cause(code=Cause.GAVE_WAY, behind=why)
    deadline_ms = turn.now_ms + turn.state.spec.preemption_grace_ms
    for each in _with_its_leases(turn.state, victim):
        # A recalled lease starts no further task, and so is given back as soon as this one ends.
        if isinstance(each, Lease) and (each.kind, each.state) == (
            Backlog.kind,
            LeaseState.GRANTED,
        ):
            turn.emit(Event(lease_recalled=LeaseChanged(id=each.id, cause=cause)))
        started = _naming(each)
        started.cause.CopyFrom(cause)
        started.deadline_ms = deadline_ms
        turn.emit(Event(preemption_started=started))
    if isinstance(victim, Group) and not leases_inside(victim):
        yield_group(turn, victim, cause)


def may_call_off(victim: Victim) -> bool:
    """False for a job's command, whose warning is a SIGTERM that cannot be taken back."""
    return victim.kind != Job.kind


def call_off(turn: Turn, victim: Victim) -> None:
    """Let a warned victim run on, if it still can."""
    for each in _with_its_leases(turn.state, victim) if may_call_off(victim) else ():
        if each.id in turn.state.preemptions:
            turn.emit(Event(preemption_called_off=_naming(each)))


def stop_due(turn: Turn) -> None:
    """Stop the victims whose grace period is over, and the groups that all their work has left."""
    state, turn.trigger_id = turn.state, "timer"
    for id, (cause, deadline_ms) in list(state.preemptions.items()):
        # The stop of a group or a job ends other work with it.
        if id not in state.preemptions:
            continue
        victim, is_due = victim_with(state, id), deadline_ms <= turn.now_ms
        if isinstance(victim, Group):
            if is_due or not any(each.leases for each in victim.placed.values()):
                yield_group(turn, victim, cause)
        elif is_due:
            demand = state.lease_demand(victim.demand_id)
            if isinstance(demand, Actor):
                end_actor(turn, demand, cause, may_restart=True)
            elif isinstance(demand, Job):
                requeue_job(turn, demand, cause)
            else:
                revoke_lease(turn, victim.id, cause)


def _with_its_leases(state: State, victim: Victim) -> list[Victim]:
    """Return the victim, and then for a group the leases in it that are not revoked."""
    inside = leases_inside(victim) if isinstance(victim, Group) else []
    return [victim, *(state.leases[id] for id in inside if id not in state.revoked)]


def _naming(victim: Victim) -> PreemptionChanged:
    if isinstance(victim, Group):
        return PreemptionChanged(group_id=victim.id)
    return PreemptionChanged(id=victim.id)
