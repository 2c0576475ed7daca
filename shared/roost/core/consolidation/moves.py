"""Carries out moves in the GCS: accepts those that are still right, and follows them to their end.

A move waits for its replacements, and then drains its nodes. The drain recalls leases and has Serve
start successors. Preemptible work is warned last, so that a move which stalls has stopped nothing.
"""

from collections.abc import Callable, Iterator, Sequence

from roost.core.consolidation.rehearsal import Rehearsal, after_moves, nodes_of, rehearse
from roost.core.consolidation.survey import Survey, new_host_id, requested_nodes
from roost.core.consolidation.work import (
    Mobility,
    at_home_on,
    is_replaceable,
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
from roost.core.schedule.what_if import what_if
from roost.core.state.cluster import State
from roost.core.state.demands import Demand
from roost.core.state.nodes import Node
from roost.core.state.victims import Victim, may_preempt, protected_until_ms
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import DrainStarted, Ended, Event, Move
from roost.internal.reports_pb2 import ProposedMove
from roost.internal.types_pb2 import Destination

# A move is called off if work that may not be stopped still runs this long after its drain began.
WORK_TIMEOUT_MS = 60_000
# Replicas get longer, as a successor may load a model. So do a node's unfinished calls.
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
            # Later moves were planned around this one, so they are dropped with it.
            if not _is_allowed(survey, each, nodes):
                break
            if (rehearsal := rehearse(trial, nodes, each.destinations)).left:
                break
            survey.count(each)
            accepted.append((each, nodes, rehearsal.destinations()))
    for each, nodes, destinations in accepted:
        move = Move(id=each.node_ids[0], node_ids=each.node_ids, saving_micros=each.saving_micros)
        move.instance_ids.extend(id for name in each.launches for id in launch(name))
        hosts = {new_host_id(position): id for position, id in enumerate(move.instance_ids)}
        move.destinations.extend(destinations)
        for destination in move.destinations:
            destination.target_id = hosts.get(destination.target_id, destination.target_id)
        _log(turn, move)
        # With nothing to wait for, this check still holds. Another would rehearse every move again.
        if not move.instance_ids:
            _log_destinations(turn, move, destinations)
            _close(turn, nodes)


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


def check_before_stops(turn: Turn) -> None:
    """Call off each move that is about to stop work for which there is no longer a place.

    Call this before `stop_due`. Other work may have taken the place during the grace period.
    """
    state, turn.trigger_id = turn.state, "consolidation"
    due = {id for id, warning in state.preemptions.items() if warning.deadline_ms <= turn.now_ms}
    moves = [(x, nodes_of(state, x.node_ids)) for x in state.moves.values()] if due else []
    stopping = {x.id for x, nodes in moves if any(w.id in due for w in _warned(state, nodes))}
    if not stopping:
        return
    with what_if(state) as trial:
        rehearsals = [rehearse(trial, nodes, move.destinations) for move, nodes in moves]
    for (move, nodes), rehearsal in zip(moves, rehearsals, strict=True):
        if move.id in stopping and (cause := _hindrance(turn, nodes, rehearsal)):
            _call_off(turn, move, cause)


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
            times_ms += [move.drained_ms + WORK_TIMEOUT_MS, move.drained_ms + STALL_TIMEOUT_MS]
            work = work_on(state, nodes_of(state, move.node_ids))
            times_ms += (protected_until_ms(state, each) for each in _to_warn(state, work))
    return min((time_ms for time_ms in times_ms if time_ms > now_ms), default=None)


def _objections(state: State, move: Move, nodes: list[Node]) -> Iterator[Cause]:
    """Yield the reasons why a move's premise has gone."""
    is_drained = move.HasField("drained_ms")
    for node in nodes:
        is_as_planned = node.cause == _CONSOLIDATED if is_drained else node.drain is None
        if not (is_as_planned and state.spec.consolidation.enabled):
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
    if not requested_nodes(state, turn.now_ms).isdisjoint(move.node_ids):
        return _OUTDATED
    if cause := _plan_again(turn, move, nodes):
        return cause
    _close(turn, nodes)
    return None


def _close(turn: Turn, nodes: list[Node]) -> None:
    """Start the drains of a move that has just been checked, and warn its work if that is due."""
    for node in nodes:
        turn.emit(Event(drain_started=DrainStarted(id=node.id, cause=_CONSOLIDATED, idle=True)))
    if _is_warning_due(turn, nodes):
        _warn(turn, nodes)


def _empty(turn: Turn, move: Move, nodes: list[Node]) -> Cause | None:
    """Let go of the nodes that are empty and warn what is due, or return why the move must end."""
    state, waited_ms = turn.state, turn.now_ms - move.drained_ms
    for node in nodes:
        if node.id in state.nodes.live:
            end_if_cleared(turn, node)
    nodes = nodes_of(state, move.node_ids)
    if waited_ms >= WORK_TIMEOUT_MS:
        work = work_on(state, nodes)
        others = (each for each in work if not is_replaceable(live_demand(state, each)))
        if any(mobility(state, each) is not Mobility.PREEMPTIBLE for each in others):
            return Cause(code=Cause.MOVE_TIMED_OUT, duration_ms=WORK_TIMEOUT_MS)
        # A grace period, an exit and a handover end by themselves, however long they take.
        is_leaving = all(x.id in state.preemptions for x in work)
        is_pinned = not work and any(node.pinned for node in nodes)
        if waited_ms >= STALL_TIMEOUT_MS and (not is_leaving or is_pinned):
            return Cause(code=Cause.MOVE_TIMED_OUT, duration_ms=STALL_TIMEOUT_MS)
    if not _is_warning_due(turn, nodes):
        return None
    if cause := _plan_again(turn, move, nodes):
        return cause
    _warn(turn, nodes)
    return None


def _is_warning_due(turn: Turn, nodes: list[Node]) -> bool:
    """True once only preemptible work is left, and all of it has had its minimum running time."""
    victims = _to_warn(turn.state, work_on(turn.state, nodes))
    times_ms = [protected_until_ms(turn.state, each) for each in victims]
    return bool(victims) and max(times_ms) <= turn.now_ms


def _warn(turn: Turn, nodes: list[Node]) -> None:
    for node in nodes:
        for victim in work_on(turn.state, [node]):
            if may_preempt(turn.state, victim):
                why = Cause(code=Cause.NODE_EMPTIED, subject=node.as_subject())
                preemptions.preempt(turn, victim, why)


def _to_warn(state: State, work: list[Victim]) -> list[Victim]:
    """Return the work that has had no warning, or nothing while some is not preemptible."""
    if any(mobility(state, each) is not Mobility.PREEMPTIBLE for each in work):
        return []
    return [each for each in work if may_preempt(state, each)]


def _plan_again(turn: Turn, move: Move, nodes: list[Node]) -> Cause | None:
    """Log where the work would go now, or return the cause if some of it cannot go."""
    with after_moves(turn.state, but=move) as trial:
        rehearsal = rehearse(trial, nodes, move.destinations)
    if not (cause := _hindrance(turn, nodes, rehearsal)):
        _log_destinations(turn, move, rehearsal.destinations())
    return cause


def _hindrance(turn: Turn, nodes: list[Node], rehearsal: Rehearsal) -> Cause | None:
    """Return why the work of these nodes cannot leave them now, or None if it can."""
    state = turn.state
    if state.leader_local.withholds_grants(turn.now_ms):
        return _OUTDATED
    unmovable = (
        live_demand(state, x) for x in work_on(state, nodes) if not mobility(state, x).can_move
    )
    if staying := [*at_home_on(state, nodes), *unmovable]:
        return _about(Cause.WORK_MAY_NOT_MOVE, staying[0])
    return _about(Cause.NO_ROOM_ELSEWHERE, rehearsal.left[0]) if rehearsal.left else None


def _log_destinations(turn: Turn, move: Move, destinations: list[Destination]) -> None:
    """Log where the work of a move that drains, or is about to, will go."""
    plan = Move(
        id=move.id,
        node_ids=move.node_ids,
        instance_ids=move.instance_ids,
        destinations=destinations,
        drained_ms=move.drained_ms if move.HasField("drained_ms") else turn.now_ms,
        saving_micros=move.saving_micros,
    )
    _log(turn, plan)


def _log(turn: Turn, move: Move) -> None:
    move.last_lease = turn.state.last_lease
    turn.emit(Event(move_planned=move))


def _call_off(turn: Turn, move: Move, cause: Cause) -> None:
    state = turn.state
    nodes = nodes_of(state, move.node_ids)
    for work in _warned(state, nodes):
        preemptions.call_off(turn, work)
    for node in nodes:
        if node.cause == _CONSOLIDATED:
            call_off_drain(turn, node, cause)
    turn.emit(Event(move_ended=Ended(id=move.id, cause=cause)))


def _warned(state: State, nodes: list[Node]) -> list[Victim]:
    """Return the work on these nodes that a move has warned."""
    return [
        work
        for work in work_on(state, nodes)
        if (warning := state.preemptions.get(work.id))
        and warning.cause.behind.code == Cause.NODE_EMPTIED
    ]


def _about(code: Cause.Code.ValueType, demand: Demand) -> Cause:
    return Cause(code=code, subject=demand.as_subject())
