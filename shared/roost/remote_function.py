"""The type of a function under `@remote`."""

from roost.sdk.functions import RemoteFunction

__all__ = ["RemoteFunction"]
