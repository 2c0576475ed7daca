"""Shapes, which say what a lease or a bundle needs, and the strategies of placement groups.

The SDK and the GCS both check users' requests with these.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, Self

from roost._pickled import pickled_as
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import (
    NODE_ID_LABEL,
    AnyOf,
    Requirement,
    parse_choice,
    parse_selector,
    pinned_nodes,
)
from roost.core.model.quantities import (
    CPU,
    DEVICE_RESOURCES,
    ONE,
    checked_amounts,
    format_amounts,
    to_amounts,
)
from roost.internal import types_pb2

MAX_BUNDLES = 10_000
# The most shapes in one group or floor. The search takes time in proportion to their number.
MAX_SHAPES = 1000
ANY_BUNDLE = -1
_MAX_CACHED_BYTES = 1024


class Strategy(StrEnum):
    """How a placement group's bundles are laid out over nodes, as in Ray."""

    PACK = "PACK"
    SPREAD = "SPREAD"
    STRICT_PACK = "STRICT_PACK"
    STRICT_SPREAD = "STRICT_SPREAD"

    @classmethod
    def parse(cls, name: object) -> Self:
        if name not in list(cls):
            raise InvalidInput(f"unknown strategy {name!r}; choose one of {', '.join(cls)}")
        return cls(str(name))


@pickled_as("Shape")
class Shape(NamedTuple):
    """Resource amounts and a label selector, both sorted so that equal shapes compare equal."""

    amounts: tuple[tuple[str, int], ...] = ()
    # It has at most one `AnyOf`, which sorts last.
    selector: tuple[Requirement | AnyOf, ...] = ()
    # Unless `per_node` is 0, a node takes at most that many leases whose shapes have this key.
    limit_key: str = ""
    per_node: int = 0

    @classmethod
    def parse(
        cls, resources: Mapping[str, object], selector: Mapping[str, str] | None = None
    ) -> Self:
        """Return a checked shape, given a user's numbers."""
        return cls.of(to_amounts(resources), selector)

    @classmethod
    def of(cls, amounts: Mapping[str, int], selector: Mapping[str, str] | None = None) -> Self:
        """Return a checked shape, given amounts in units."""
        checked = checked_amounts(amounts)
        return cls(tuple(checked.items()), () if selector is None else parse_selector(selector))

    @staticmethod
    def from_proto(shape: types_pb2.Shape) -> "Shape":
        if len(data := shape.SerializeToString()) > _MAX_CACHED_BYTES:
            return _parse(shape)
        return _parse_cached(data)

    def to_proto(self) -> types_pb2.Shape:
        shape = types_pb2.Shape(amounts=dict(self.amounts), selector=self.selector_text())
        if self.per_node:
            shape.limit_key, shape.per_node = self.limit_key, self.per_node
        if any_of := self.any_of:
            for choice in any_of.choices:
                shape.choices.add(requirements=map(str, choice))
        return shape

    def selector_text(self) -> dict[str, str]:
        return {each.key: each.text for each in self.selector if isinstance(each, Requirement)}

    @property
    def any_of(self) -> AnyOf | None:
        """The label selectors that its fallbacks or soft labels let it choose from, or None."""
        last = self.selector[-1] if self.selector else None
        return last if isinstance(last, AnyOf) else None

    def with_choices(self, choices: Iterable[Iterable[Requirement]]) -> "Shape":
        """Return this shape, which has no choices, with these."""
        any_of = AnyOf.of(choices)
        return self._replace(selector=(*self.selector, any_of)) if any(any_of.choices) else self

    def with_fallbacks(self, selectors: Sequence[Mapping[str, str]]) -> "Shape":
        """Return this shape, which has no choices, with selectors to fall back on."""
        if not selectors:
            return self
        later = map(parse_selector, selectors)
        return self._replace(selector=()).with_choices([self.requirements(), *later])

    def by_choice(self) -> list["Shape"]:
        """Return this shape held to each of its choices, best first, or else just this shape."""
        if not (any_of := self.any_of):
            return [self]
        selectors = (sorted({*self.selector[:-1], *choice}) for choice in any_of.choices)
        return [self._replace(selector=tuple(selector)) for selector in selectors]

    def requirements(self) -> list[Requirement]:
        """Return the requirements of its selector, and those of each choice."""
        plain = [each for each in self.selector if isinstance(each, Requirement)]
        return plain + list(chain(*self.any_of.choices)) if self.any_of else plain

    def amount(self, name: str) -> int:
        return next((units for key, units in self.amounts if key == name), 0)

    @property
    def uses_devices(self) -> bool:
        return not DEVICE_RESOURCES.isdisjoint(dict(self.amounts))

    @property
    def named_nodes(self) -> tuple[str, ...]:
        """The ids of the nodes that its selector pins it to. Empty if it is not pinned."""
        return pinned_nodes(self.selector) if self.selector else ()

    @property
    def wanted_nodes(self) -> tuple[str, ...]:
        """The ids of the nodes that it is pinned to, or else that any of its choices names."""
        if not self.selector:
            return ()
        if (named := self.named_nodes) or not (any_of := self.any_of):
            return named
        return tuple(id for choice in any_of.choices for id in pinned_nodes(choice))

    def pinned_to(self, node_id: str) -> "Shape":
        pin = parse_selector({NODE_ID_LABEL: node_id})
        return self._replace(selector=tuple(sorted({*self.selector, *pin})))

    def with_placement_cpu(self) -> "Shape":
        """Return this shape with 1 CPU if it has none, which a default actor needs to be placed."""
        amounts = {CPU: ONE} | dict(self.amounts)
        return self._replace(amounts=tuple(sorted(amounts.items())))

    def limited(self, key: str, per_node: int) -> "Shape":
        """Return this shape with a limit on the leases of a key that share a node. 0 is none."""
        return self._replace(limit_key=key, per_node=per_node) if per_node else self

    def counts(self, leases: int = 1) -> tuple[tuple[str, int], ...]:
        """Return what so many of its leases add to their node's count for its limit."""
        return ((self.limit_key, leases),) if self.per_node else ()

    def conditions_text(self) -> str:
        """Return the words for its selector and its limit, which follow those for its amounts."""
        where = f" where {', '.join(map(str, self.selector))}" if self.selector else ""
        return f"{where} (at most {self.per_node:,} on a node)" if self.per_node else where

    def __str__(self) -> str:
        return format_amounts(self.amounts) + self.conditions_text()


@lru_cache(maxsize=1024)
def _parse_cached(data: bytes) -> Shape:
    """Parse a serialized shape. Most demand repeats a few, which then share one checked object."""
    return _parse(types_pb2.Shape.FromString(data))


def _parse(shape: types_pb2.Shape) -> Shape:
    choices = (parse_choice(choice.requirements) for choice in shape.choices)
    parsed = Shape.of(shape.amounts, shape.selector).with_choices(choices)
    return parsed.limited(shape.limit_key, shape.per_node)


def check_bundles(bundles: Sequence[Shape]) -> None:
    """Raise `InvalidInput` if a group has no bundles, too many, or an empty one."""
    if not bundles:
        raise InvalidInput("a group needs at least one bundle")
    if len(bundles) > MAX_BUNDLES:
        raise InvalidInput(f"a group has at most {MAX_BUNDLES:,} bundles, not {len(bundles):,}")
    if len(set(bundles)) > MAX_SHAPES:
        raise InvalidInput(f"a group's bundles have at most {MAX_SHAPES:,} different shapes")
    for index, bundle in enumerate(bundles):
        if not bundle.amounts:
            raise InvalidInput(f"bundle {index} is empty: it needs some resource above zero")
        if bundle.per_node:
            raise InvalidInput(f"bundle {index} has a limit for each node, which only leases may")
