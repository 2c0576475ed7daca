"""Ids as objects, for the parts of Ray's API that do not give them as text."""

from dataclasses import dataclass
from typing import Self

from roost._pickled import pickled_as, public
from roost.system.ids import new_id


@pickled_as("BaseID")
@dataclass(frozen=True, repr=False, init=False)
class _ID:
    """The base of the id classes. Two ids are equal if their classes and their digits are."""

    _hex: str

    def __init__(self, id: bytes | str) -> None:
        """Make an id from what `binary` or `hex` returns."""
        if not isinstance(id, bytes | str):
            raise TypeError(f"{type(self).__name__} takes bytes or a str, not {id!r}")
        vars(self)["_hex"] = id.hex() if isinstance(id, bytes) else id

    @classmethod
    def from_hex(cls, hex_id: str) -> Self:
        """Make an id from what `hex` returns."""
        return cls(bytes.fromhex(hex_id))

    @classmethod
    def from_random(cls) -> Self:
        """Make a new id, which names nothing."""
        return cls(new_id())

    def hex(self) -> str:
        """Return the id as text."""
        return self._hex

    def binary(self) -> bytes:
        """Return the id as bytes."""
        return bytes.fromhex(self._hex)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hex})"


@public("roost")
class ActorID(_ID):
    """The id of an actor."""


@public("roost")
class JobID(_ID):
    """The id of a job."""


@public("roost")
class NodeID(_ID):
    """The id of a node."""


@public("roost")
class PlacementGroupID(_ID):
    """The id of a placement group."""


@public("roost")
class TaskID(_ID):
    """The id of a task."""
