"""The type of a function under `@remote`."""

from roost.sdk.api.functions import RemoteFunction

__all__ = ["RemoteFunction"]
