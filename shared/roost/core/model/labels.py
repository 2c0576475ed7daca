"""Node labels and the selectors that match them, in Kubernetes' syntax."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from roost._pickled import pickled_as
from roost.core.model.errors import InvalidInput

ACCELERATOR_LABEL = "ray.io/accelerator-type"
NODE_ID_LABEL = "ray.io/node-id"
NODE_TYPE_LABEL = "ray.io/node-group"

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DNS_PART = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"(?:(?=[^/]{{1,253}}/){_DNS_PART}(?:\.{_DNS_PART})*/)?{_NAME}")
_VALUE = re.compile(rf"(?:{_NAME})?")
_EXISTS = "exists()"
MAX_CHOICES = 64
_SYNTAX = "at most 63 letters, digits, '-', '_' or '.', starting and ending with a letter or digit"


@pickled_as("Requirement")
class Requirement(NamedTuple):
    """One key of a selector: the label must have one of the values, or if `negated` none.

    With no values listed, the label must exist, or if `negated` be missing.
    """

    key: str
    values: tuple[str, ...]
    negated: bool

    def matches(self, labels: Mapping[str, str]) -> bool:
        key, values, negated = self
        return (labels.get(key) in values if values else key in labels) != negated

    @property
    def text(self) -> str:
        values = self.values[0] if len(self.values) == 1 else f"in({','.join(self.values)})"
        return "!" * self.negated + (values if self.values else _EXISTS)

    def __str__(self) -> str:
        return f"{self.key}={self.text}"


Selector = tuple[Requirement, ...]


class AnyOf(NamedTuple):
    """The part of a selector that a node meets by matching any of several `choices`.

    A `fallback_strategy` and soft labels both become one. To whatever asks if work fits, it is one
    more requirement. Only the scheduler and the planner go by the order, which is best first.
    """

    # Always "~", which is no label's key and makes this sort after the requirements.
    key: str
    choices: tuple[Selector, ...]

    @classmethod
    def of(cls, choices: Iterable[Iterable[Requirement]]) -> Self:
        """Return one with these choices, less repeats and any after one that every node meets."""
        kept = list(dict.fromkeys(tuple(sorted(set(choice))) for choice in choices))
        if () in kept:
            del kept[kept.index(()) + 1 :]
        if len(kept) > MAX_CHOICES:
            raise InvalidInput(f"work has at most {MAX_CHOICES} choices of labels, not {len(kept)}")
        return cls("~", tuple(kept))

    @property
    def sufficient(self) -> list[Selector]:
        """The choices that decide which nodes match: those that do not merely add to another."""
        sets = [set(choice) for choice in self.choices]
        return [each for each in self.choices if not any(other < set(each) for other in sets)]

    def rank(self, labels: Mapping[str, str]) -> int:
        """Return the position of the first choice that the labels match, or one past the last."""
        matching = (all(each.matches(labels) for each in choice) for choice in self.choices)
        return next((at for at, matches in enumerate(matching) if matches), len(self.choices))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.rank(labels) < len(self.choices)

    def __str__(self) -> str:
        listed = " or else ".join(" and ".join(map(str, each)) for each in self.choices if each)
        return listed if self.choices[-1] else f"preferably {listed}"


def pinned_nodes(selector: Iterable[Requirement | AnyOf]) -> tuple[str, ...]:
    """Return the ids of the only nodes that can match a selector, or none if it is not pinned."""
    pins = []
    for each in selector:
        if isinstance(each, AnyOf):
            if all(named := [pinned_nodes(choice) for choice in each.choices]):
                pins.append(tuple(sorted(set().union(*named))))
        elif each.key == NODE_ID_LABEL and not each.negated:
            pins.append(each.values)
    return min(pins, key=len, default=())


def parse_choice(requirements: Iterable[str]) -> Selector:
    """Parse requirements that are each written as `str` gives them."""
    return tuple(_parse_requirement(*text.partition("=")[::2]) for text in requirements)


def presence(key: str, negated: bool) -> Requirement:
    """Return the requirement that a label exists, or if `negated` that it is missing."""
    _check_key(key)
    if key == NODE_ID_LABEL:
        # A node type lacks this label, so the planner would take its nodes to lack it too.
        raise InvalidInput(f"every node has the label {key}: compare it with some ids")
    return Requirement(key, (), negated)


def parse_selector(selector: Mapping[str, str]) -> tuple[Requirement, ...]:
    """Check a user's label selector, and return its requirements in sorted order."""
    if not isinstance(selector, Mapping):
        raise InvalidInput(f"a label selector must map labels to values, not be {selector!r}")
    return tuple(sorted(_parse_requirement(key, text) for key, text in selector.items()))


def node_labels(
    own: Mapping[str, str], node_type: str, node_id: str = "", resources: Iterable[str] = ()
) -> dict[str, str]:
    """Return a node's own labels, and those that its type, its id and its accelerator imply."""
    implied = {NODE_TYPE_LABEL: node_type} if node_type else {}
    for kind, _, model in (name.partition(":") for name in sorted(resources)):
        if kind == "accelerator_type" and model and _VALUE.fullmatch(model):
            implied.setdefault(ACCELERATOR_LABEL, model)
    labels = implied | dict(own)
    if node_id:
        labels[NODE_ID_LABEL] = node_id
    return labels


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return labels in sorted order, or raise `InvalidInput` if one has the wrong syntax."""
    for key, value in labels.items():
        _check_key(key)
        if not isinstance(value, str) or not _VALUE.fullmatch(value):
            raise InvalidInput(f"label {key} has the value {value!r}; a value is {_SYNTAX}")
    return dict(sorted(labels.items()))


def _parse_requirement(key: str, text: str) -> Requirement:
    """Parse one label's selector: `v`, `in(a,b)` or `exists()`, each perhaps after a `!`."""
    _check_key(key)
    if not isinstance(text, str):
        raise InvalidInput(f"the selector for label {key} must be text, not {text!r}")
    body = text.removeprefix("!")
    if body == _EXISTS:
        return presence(key, negated=body != text)
    listed = body.startswith("in(") and body.endswith(")")
    values = [value.strip() for value in body[3:-1].split(",")] if listed else [body]
    if not all(_VALUE.fullmatch(value) and (value or not text) for value in values):
        raise InvalidInput(
            f"the selector for label {key} is {text!r}; write v, !v, in(a,b) or !in(a,b), "
            f"where a value is {_SYNTAX}"
        )
    return Requirement(key, tuple(sorted(set(values))), negated=body != text)


def _check_key(key: str) -> None:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise InvalidInput(
            f"{key!r} is not a label: it is an optional prefix like example.com/, then {_SYNTAX}"
        )
