"""Ids as objects, for the parts of Ray's API that do not give them as text."""

from dataclasses import dataclass
from typing import Self

from roost.system.ids import new_id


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
