"""Node labels and the selectors that match them, in Kubernetes' syntax."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from roost._pickled import pickled_as
from roost.core.model.errors import InvalidInput

ACCELERATOR_LABEL = "ray.io/accelerator-type"
NODE_ID_LABEL = "ray.io/node-id"
NODE_TYPE_LABEL = "ray.io/node-group"

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DNS_PART = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"(?:(?=[^/]{{1,253}}/){_DNS_PART}(?:\.{_DNS_PART})*/)?{_NAME}")
_VALUE = re.compile(rf"(?:{_NAME})?")
_SYNTAX = "at most 63 letters, digits, '-', '_' or '.', starting and ending with a letter or digit"


@pickled_as("Requirement")
class Requirement(NamedTuple):
    """One key of a selector: the label must have one of the values, or if `negated` none."""

    key: str
    values: tuple[str, ...]
    negated: bool

    def matches(self, labels: Mapping[str, str]) -> bool:
        return (labels.get(self.key) in self.values) != self.negated

    @property
    def text(self) -> str:
        values = self.values[0] if len(self.values) == 1 else f"in({','.join(self.values)})"
        return f"!{values}" if self.negated else values

    def __str__(self) -> str:
        return f"{self.key}={self.text}"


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
    """Parse one label's selector: `v`, `!v`, `in(a,b)` or `!in(a,b)`."""
    _check_key(key)
    if not isinstance(text, str):
        raise InvalidInput(f"the selector for label {key} must be text, not {text!r}")
    body = text.removeprefix("!")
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
