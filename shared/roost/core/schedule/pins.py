"""Deals with work that is pinned to nodes, once none of them will take it.

No launch can replace a named node, so waiting for one would hang. `decide` calls this in each
turn, before the scheduler.
"""

from roost.core.fit.resources import copies
from roost.core.fold.turn import Turn
from roost.core.model.causes import ActorFailure
from roost.core.model.phrases import MAX_LISTED
from roost.core.model.shapes import Shape
from roost.core.model.states import JobState, NodeState
from roost.core.plan.inputs import nodes_kept_for
from roost.core.schedule.drains import call_off_drain
from roost.core.schedule.endings import end_actor, end_backlog, end_job
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Ask, Backlog, Demand, Job, LeaseDemand
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Ended, Event


def follow_pins(turn: Turn) -> None:
    """Drop a soft pin, or fail the work with a hard one, if none of its nodes will take it.

    If one may, call off the idle drains of the nodes that it names. Work that names nodes in only
    some of its choices of labels is not pinned, so it never fails here.
    """
    state, turn.trigger_id = turn.state, "scheduler"
    asks = state.queues if state.dirty.departures else state.dirty.asks
    pinned = [a for a in asks if isinstance(a, Ask) and not a.bundle and a.to_place.wanted_nodes]
    for ask in sorted(pinned):
        if ask.to_place.named_nodes and (obstacle := obstacle_to(state, ask)):
            for demand in list(state.queues.get(ask, ())):
                _give_up(turn, demand, obstacle)
            continue
        for node in nodes_kept_for(state, ask):
            if node.drain and node.drain.idle:
                call_off_drain(turn, node, Cause(code=Cause.NAMED_BY_WORK))


def obstacle_to(state: State, ask: Ask) -> Cause | None:
    """Return why none of an ask's named nodes will ever take it, or None if one may."""
    obstacles = []
    for id in ask.to_place.named_nodes:
        obstacle = _obstacle_on(state, id, ask.to_place)
        if obstacle is None:
            return None
        obstacles.append(obstacle)
    if len(obstacles) == 1:
        return obstacles[0]
    return Cause(code=Cause.SEVERAL, parts=obstacles[:MAX_LISTED], count=len(obstacles))


def _obstacle_on(state: State, node_id: str, shape: Shape) -> Cause | None:
    """Return why a node will never take a shape, or None if it may."""
    node = state.nodes.get(node_id)
    if node is None:
        return Cause(code=Cause.NODE_UNKNOWN, node_id=node_id)
    if node.state is NodeState.DEAD:
        return Cause(code=Cause.NODE_GONE, subject=node.as_subject(), behind=node.cause)
    if node.drain and not node.drain.idle:
        return Cause(code=Cause.NODE_LEAVING, subject=node.as_subject(), behind=node.cause)
    if not copies(node.empty, shape):
        offer = types.Shape(amounts=node.info.resources, selector=node.info.labels)
        subject = node.as_subject()
        return Cause(
            code=Cause.NODE_TOO_SMALL, subject=subject, shape=shape.to_proto(), offer=offer
        )
    return None


def _give_up(turn: Turn, demand: Demand, obstacle: Cause) -> None:
    if not isinstance(demand, LeaseDemand) or not demand.unmet:
        return
    cause = Cause(code=Cause.PINNED, behind=obstacle)
    if demand.fallback:
        turn.emit(Event(preference_dropped=Ended(id=demand.id, cause=obstacle)))
    elif isinstance(demand, Actor):
        end_actor(turn, demand, cause, failure=ActorFailure.REFUSED)
    # A job that has lost its node has a cause. Any other job waits, with a reason.
    elif isinstance(demand, Job) and demand.cause:
        end_job(turn, demand, JobState.FAILED, cause)
    # Tasks that still run on a draining node may finish there.
    elif isinstance(demand, Backlog) and not demand.leases:
        end_backlog(turn, demand, cause)
