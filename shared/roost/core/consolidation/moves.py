"""Carries out moves in the GCS: accepts those that are still right, and follows them to their end.

A move waits for its replacements, and then drains its nodes. The drain recalls leases and has Serve
start successors. Preemptible work is warned last, so that a move which stalls has stopped nothing.
"""

from collections.abc import Callable, Iterator, Sequence

from roost.core.consolidation.rehearsal import after_moves, nodes_of, rehearse
from roost.core.consolidation.survey import Survey, new_host_id
from roost.core.consolidation.work import (
    Mobility,
    live_demand,
    mobility,
    waiting_for_nodes,
    with_use_for,
    work_on,
)
from roost.core.fold.turn import Turn
from roost.core.plan.caps import Headroom, stays
from roost.core.schedule import preemptions
from roost.core.schedule.drains import call_off_drain, end_if_cleared, hosts_of
from roost.core.schedule.scheduler import schedule
from roost.core.state.cluster import State
from roost.core.state.demands import Backlog, Demand
from roost.core.state.nodes import Lease, Node
from roost.core.state.victims import Victim, may_preempt, protected_until_ms
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import DrainStarted, Ended, Event, Move
from roost.internal.reports_pb2 import ProposedMove

# A move is called off if tasks that may not be stopped still run this long after its drain began,
# or if anything else still keeps a node after the second time. A successor may load a model.
TASK_TIMEOUT_MS = 60_000
STALL_TIMEOUT_MS = 600_000

_CONSOLIDATED = Cause(code=Cause.CONSOLIDATED)
_OUTDATED = Cause(code=Cause.PLAN_OUTDATED)


def start_moves(
    turn: Turn, proposed: Sequence[ProposedMove], launch: Callable[[str], list[str]]
) -> None:
    """Start the moves that are still right. `launch` starts a replica, and returns its hosts."""
    state = turn.state
    if not proposed or state.leader_local.withholds_grants(turn.now_ms):
        return
    survey, accepted = Survey(state, turn.now_ms), []
    with after_moves(state) as trial:
        for each in proposed:
            nodes = nodes_of(state, each.node_ids)
            # Later moves were planned around this one.
            if (
                not _is_allowed(survey, each, nodes)
                or rehearse(trial, nodes, each.destinations).left
            ):
                break
            survey.count(each)
            accepted.append(each)
    for each in accepted:
        move = Move(id=each.node_ids[0], node_ids=each.node_ids, saving_micros=each.saving_micros)
        move.instance_ids.extend(id for name in each.launches for id in launch(name))
        hosts = {new_host_id(position): id for position, id in enumerate(move.instance_ids)}
        move.destinations.extend(each.destinations)
        for destination in move.destinations:
            destination.target_id = hosts.get(destination.target_id, destination.target_id)
        _log(turn, move)


def _is_allowed(survey: Survey, proposed: ProposedMove, nodes: list[Node]) -> bool:
    state = survey.state
    replicas = [hosts_of(state, node) for node in nodes]
    hosts = sum(state.spec.types[x].hosts for x in proposed.launches if x in state.spec.types)
    targets = {each.target_id for each in proposed.destinations}
    return (
        bool(nodes)
        and sorted(proposed.node_ids) == sorted({host.id for each in replicas for host in each})
        and targets.difference(map(new_host_id, range(hosts))) <= state.nodes.live.keys()
        and not any(map(survey.obstacles, replicas))
        and survey.is_within_budget(nodes)
        and survey.keeps_minimums(nodes)
        and survey.may_launch(proposed.launches)
    )


def follow_moves(turn: Turn) -> None:
    """Take each move as far as it can go, or call it off. Call this after the scheduler's pass."""
    # A step can free resources and make work wait, as a group with no work in it leaves at once.
    while any(_step(turn, move) for move in list(turn.state.moves.values())):
        schedule(turn)


def _step(turn: Turn, move: Move) -> bool:
    """Take a move's next step, and return whether it had one."""
    state, events, turn.trigger_id = turn.state, len(turn.events), "consolidation"
    if not (nodes := nodes_of(state, move.node_ids)):
        turn.emit(Event(move_ended=Ended(id=move.id)))
        return True
    advance = _empty if move.HasField("drained_ms") else _drain
    if cause := next(_objections(state, move, nodes), None) or advance(turn, move, nodes):
        _call_off(turn, move, cause)
    return len(turn.events) > events


def next_step_ms(state: State, now_ms: int) -> int | None:
    """Return when time alone may next take a move further. A simulation has a turn then."""
    times_ms = []
    for move in state.moves.values():
        if move.HasField("drained_ms"):
            times_ms += [move.drained_ms + TASK_TIMEOUT_MS, move.drained_ms + STALL_TIMEOUT_MS]
            work = work_on(state, nodes_of(state, move.node_ids))
            times_ms += (protected_until_ms(state, each) for each in _to_warn(state, work))
    return min((time_ms for time_ms in times_ms if time_ms > now_ms), default=None)


def _objections(state: State, move: Move, nodes: list[Node]) -> Iterator[Cause]:
    """Yield the reasons why a move's premise has gone."""
    is_drained = move.HasField("drained_ms")
    for node in nodes:
        drains_for_it = node.cause == _CONSOLIDATED
        if (
            not drains_for_it if is_drained else node.drain
        ) or not state.spec.consolidation.enabled:
            yield _OUTDATED
        for id in sorted(node.drivers):
            yield _about(Cause.WORK_MAY_NOT_MOVE, state.jobs.live[id])
    for id in move.instance_ids:
        instance = state.instances.get(id)
        if instance is None or not stays(state, instance):
            behind = instance.cause if instance else None
            yield Cause(code=Cause.REPLACEMENT_LOST, instance_id=id, behind=behind)
    waiting = waiting_for_nodes(state) if state.queues else []
    for node in nodes:
        for demand in with_use_for(node, waiting):
            yield _about(Cause.WORK_NEEDS_NODE, demand)


def _drain(turn: Turn, move: Move, nodes: list[Node]) -> Cause | None:
    """Drain a move's nodes once its replacements have joined, or return why it must end."""
    state = turn.state
    if not any(node.in_use for node in nodes):
        return _OUTDATED
    if not all(map(state.target_node, move.instance_ids)):
        return None
    headroom = Headroom.of(state)
    for node in nodes:
        if not headroom.may_lose(node.info.node_type, 1):
            return _OUTDATED
        headroom.add(node.info.node_type, -1)
    for work in work_on(state, nodes):
        if not mobility(state, work).can_move:
            return _about(Cause.WORK_MAY_NOT_MOVE, live_demand(state, work))
    if cause := _plan_again(turn, move, nodes):
        return cause
    for node in nodes:
        turn.emit(Event(drain_started=DrainStarted(id=node.id, cause=_CONSOLIDATED, idle=True)))
    return _warn(turn, state.moves[move.id], nodes, is_checked=True)


def _empty(turn: Turn, move: Move, nodes: list[Node]) -> Cause | None:
    """Let go of the nodes that are empty and warn what is due, or return why the move must end."""
    state, waited_ms = turn.state, turn.now_ms - move.drained_ms
    for node in nodes:
        if node.id in state.nodes.live:
            end_if_cleared(turn, node)
    nodes = nodes_of(state, move.node_ids)
    if waited_ms >= TASK_TIMEOUT_MS:
        work = work_on(state, nodes)
        if any(
            _is_task(each) and mobility(state, each) is not Mobility.PREEMPTIBLE for each in work
        ):
            return Cause(code=Cause.MOVE_TIMED_OUT, duration_ms=TASK_TIMEOUT_MS)
        # A grace period, an exit and a handover end by themselves, however long they take.
        is_leaving = all(x.id in state.preemptions for x in work)
        is_pinned = not work and any(node.pinned for node in nodes)
        if waited_ms >= STALL_TIMEOUT_MS and (not is_leaving or is_pinned):
            return Cause(code=Cause.MOVE_TIMED_OUT, duration_ms=STALL_TIMEOUT_MS)
    return _warn(turn, move, nodes)


def _warn(turn: Turn, move: Move, nodes: list[Node], is_checked: bool = False) -> Cause | None:
    """Warn the preemptible work once all other work has left, if it still has somewhere to go."""
    state = turn.state
    work = work_on(state, nodes)
    if not (victims := _to_warn(state, work)):
        return None
    if any(protected_until_ms(state, each) > turn.now_ms for each in victims):
        return None
    if state.leader_local.withholds_grants(turn.now_ms):
        return _OUTDATED
    if not is_checked and (cause := _plan_again(turn, move, nodes)):
        return cause
    for node in nodes:
        for victim in work_on(state, [node]):
            if may_preempt(state, victim):
                why = Cause(code=Cause.NODE_EMPTIED, subject=node.as_subject())
                preemptions.preempt(turn, victim, why)
    return None


def _to_warn(state: State, work: list[Victim]) -> list[Victim]:
    """Return the work that has had no warning, or nothing while some is not preemptible."""
    if any(mobility(state, each) is not Mobility.PREEMPTIBLE for each in work):
        return []
    return [each for each in work if may_preempt(state, each)]


def _plan_again(turn: Turn, move: Move, nodes: list[Node]) -> Cause | None:
    """Log where the work would go now, or return the cause if some of it has no place."""
    with after_moves(turn.state, but=move) as trial:
        rehearsal = rehearse(trial, nodes, move.destinations)
    if rehearsal.left:
        return _about(Cause.NO_ROOM_ELSEWHERE, rehearsal.left[0])
    plan = Move(
        id=move.id,
        node_ids=move.node_ids,
        instance_ids=move.instance_ids,
        destinations=rehearsal.destinations(),
        drained_ms=move.drained_ms if move.HasField("drained_ms") else turn.now_ms,
        saving_micros=move.saving_micros,
    )
    _log(turn, plan)
    return None


def _log(turn: Turn, move: Move) -> None:
    move.last_lease = turn.state.last_lease
    turn.emit(Event(move_planned=move))


def _call_off(turn: Turn, move: Move, cause: Cause) -> None:
    state = turn.state
    nodes = nodes_of(state, move.node_ids)
    for work in work_on(state, nodes):
        warning = state.preemptions.get(work.id)
        if warning and warning.cause.behind.code == Cause.NODE_EMPTIED:
            preemptions.call_off(turn, work)
    for node in nodes:
        if node.cause == _CONSOLIDATED:
            call_off_drain(turn, node, cause)
    turn.emit(Event(move_ended=Ended(id=move.id, cause=cause)))


def _is_task(work: Victim) -> bool:
    return isinstance(work, Lease) and work.kind == Backlog.kind


def _about(code: Cause.Code.ValueType, demand: Demand) -> Cause:
    return Cause(code=code, subject=demand.as_subject())
