"""The part of Ray's state API that the libraries use."""

from typing import NamedTuple, NoReturn

from roost.ray_compat import refusals
from roost.sdk.cluster_state.actors import list_actors, ray_state_of

__all__ = ["get_actor", "get_task"]


class ActorRecord(NamedTuple):
    """The fields of Ray's `ActorState` that Roost has."""

    actor_id: str
    class_name: str
    state: str
    job_id: str
    name: str
    node_id: str | None
    num_restarts: int


def get_actor(id: str, *, timeout: float | None = None) -> ActorRecord | None:
    """Return the record of an actor, or None if the GCS has none.

    The call outlasts a failover of the GCS, whatever its `timeout`.
    """
    for actor in list_actors(id) if id else ():
        state, node_id = ray_state_of(actor).name, actor.node_id or None
        return ActorRecord(
            actor.id, actor.class_name, state, actor.job_id, actor.name, node_id, actor.restarts
        )
    return None


def get_task(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(refusals.refuse("ray.util.state.get_task"))
