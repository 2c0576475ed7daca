"""Actors' types, and `exit_actor`."""

from roost.sdk.api.actor_handles import ActorHandle, ActorMethod
from roost.sdk.api.actors import ActorClass, exit_actor

# Ray's name for a handle in annotations.
ActorProxy = ActorHandle

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "ActorProxy", "exit_actor"]
