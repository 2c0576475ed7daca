"""Actors' types, and `exit_actor`."""

from roost.sdk.actor_handles import ActorHandle, ActorMethod
from roost.sdk.actors import ActorClass, exit_actor

# Ray's name for a handle in annotations.
ActorProxy = ActorHandle

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "ActorProxy", "exit_actor"]
