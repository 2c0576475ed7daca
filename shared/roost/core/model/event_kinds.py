"""The kinds of event in the log, and a check that a table which dispatches by kind has them all.

Each such table passes through `for_every_kind` when its module is imported. A new kind of event
therefore stops Roost from starting until each reader has said what it does with that kind.
"""

from collections.abc import Mapping
from typing import TypeVar

from roost.core.model.errors import InvariantError
from roost.internal.events_pb2 import Event

T = TypeVar("T")

# The names of the fields in Event's `kind`, as `WhichOneof` gives them.
EVENT_KINDS = frozenset(field.name for field in Event.DESCRIPTOR.oneofs_by_name["kind"].fields)


def for_every_kind(handled: Mapping[str, T], ignored: str = "") -> dict[str, T]:
    """Return `handled`, having checked that each kind is in it or among the words of `ignored`."""
    listed = [*handled, *ignored.split()]
    if missing := EVENT_KINDS.difference(listed):
        raise InvariantError(f"these kinds are neither handled nor ignored: {sorted(missing)}")
    if wrong := {kind for kind in listed if kind not in EVENT_KINDS or listed.count(kind) > 1}:
        raise InvariantError(f"these kinds are unknown, or listed twice: {sorted(wrong)}")
    return dict(handled)
