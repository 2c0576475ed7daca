"""Ids as objects, for the parts of Ray's API that do not give them as text."""

from dataclasses import dataclass
from typing import Self

from roost.bus.ids import new_id


@dataclass(frozen=True, repr=False)
class _ID:
    _hex: str

    @classmethod
    def from_hex(cls, text: str) -> Self:
        return cls(bytes.fromhex(text).hex())

    @classmethod
    def from_random(cls) -> Self:
        """An id that names nothing."""
        return cls(new_id())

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
