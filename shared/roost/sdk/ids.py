"""Ids as objects, for the parts of Ray's API that do not give them as text."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class _ID:
    _hex: str

    def hex(self) -> str:
        return self._hex

    def binary(self) -> bytes:
        return bytes.fromhex(self._hex)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hex})"


class ActorID(_ID):
    pass


class JobID(_ID):
    pass


class NodeID(_ID):
    pass


class PlacementGroupID(_ID):
    pass


class TaskID(_ID):
    pass
