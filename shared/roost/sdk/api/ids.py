"""Ids as objects, for the parts of Ray's API that do not give them as text."""

from dataclasses import dataclass
from typing import Self

from roost._pickled import pickled_as, public
from roost.system.ids import new_id


@pickled_as("BaseID")
@dataclass(frozen=True, repr=False, init=False)
class _ID:
    _hex: str

    def __init__(self, id: bytes | str) -> None:
        """From what `binary` or `hex` gives."""
        if not isinstance(id, bytes | str):
            raise TypeError(f"{type(self).__name__} takes bytes or a str, not {id!r}")
        vars(self)["_hex"] = id.hex() if isinstance(id, bytes) else id

    @classmethod
    def from_hex(cls, hex_id: str) -> Self:
        return cls(bytes.fromhex(hex_id))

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


@public("roost")
class ActorID(_ID):
    pass


@public("roost")
class JobID(_ID):
    pass


@public("roost")
class NodeID(_ID):
    pass


@public("roost")
class PlacementGroupID(_ID):
    pass


@public("roost")
class TaskID(_ID):
    pass
