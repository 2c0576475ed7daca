"""Looks up actors by their ids, and follows the state of one without a call for each read."""

from collections.abc import Sequence
from enum import IntEnum

from roost import protocol as p
from roost.core.model.states import ActorState
from roost.internal.calls_pb2 import Call
from roost.sdk.client import runtime
from roost.sdk.client.session import CountedRef
from roost.v1.status_pb2 import Actor


class RayActorState(IntEnum):
    """An actor's state, with the names and numbers of Ray's `ActorTableData.ActorState`."""

    PENDING_CREATION = 1
    ALIVE = 2
    RESTARTING = 3
    DEAD = 4


def ray_state_of(actor: Actor | p.ActorChanged) -> RayActorState:
    """Return an actor's state as Ray names it. Ray has none for a constructor that is running."""
    if actor.state == ActorState.ALIVE:
        return RayActorState.ALIVE
    if actor.state == ActorState.DEAD:
        return RayActorState.DEAD
    has_run = actor.restarts or actor.preemptions
    return RayActorState.RESTARTING if has_run else RayActorState.PENDING_CREATION


def list_actors(actor_id: str = "") -> Sequence[Actor]:
    """Return the live actors and the last that died. With an id, return only that one, if any."""
    return runtime.session().call(Call(list_actors=actor_id)).status.actors


def local_state(handle: CountedRef) -> RayActorState:
    """Return the last state of an actor that this process has heard of.

    Only the first read waits. It has the home send every later change.
    """
    session = runtime.session()
    actor = session.id_of(handle)
    while (heard := session.actor_states.setdefault(actor, None)) is None:
        session.ask(p.WatchActor(actor))
    return ray_state_of(heard)
