"""Actors' types, and `exit_actor`."""

from roost.sdk.actors import ActorClass, ActorHandle, ActorMethod, exit_actor

# Ray's name for a handle in annotations.
ActorProxy = ActorHandle

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "ActorProxy", "exit_actor"]
