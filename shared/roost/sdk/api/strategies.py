"""The values of `scheduling_strategy` that choose among nodes, and what they mean to the GCS.

The strategy for a placement group is in `placement_groups`.
"""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from roost._pickled import public
from roost.core.model.labels import NODE_ID_LABEL, Requirement, checked_labels
from roost.internal.types_pb2 import Preference
from roost.sdk.api.plain_errors import plain_errors

SPREAD = "SPREAD"


@public("roost.util.scheduling_strategies")
class NodeAffinitySchedulingStrategy:
    """A `scheduling_strategy` that runs a task or actor on one node, waiting while it is full.

    If the node is gone, leaving or too small, the work fails, or with `soft` goes elsewhere. With
    `_spill_on_unavailable`, soft work also goes elsewhere in place of waiting.
    """

    def __init__(
        self,
        node_id: Any,
        soft: bool,
        _spill_on_unavailable: bool = False,
        _fail_on_unavailable: bool = False,
    ) -> None:
        text = node_id.hex() if hasattr(node_id, "hex") else node_id
        if not isinstance(text, str) or not re.fullmatch("[0-9a-f]{16,56}", text):
            raise ValueError(f"{node_id!r} is not a node's id; nodes() gives those as NodeID")
        if _spill_on_unavailable and not soft:
            raise ValueError("_spill_on_unavailable needs soft=True")
        if _fail_on_unavailable:
            raise NotImplementedError("Roost does not support _fail_on_unavailable")
        self.node_id: str = text
        self.soft = bool(soft)
        self._spill_on_unavailable = bool(_spill_on_unavailable)


class _Operator:
    """The base of the conditions that compare a label with some values."""

    _negated: bool

    def __init__(self, *values: str) -> None:
        if not values or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{type(self).__name__} takes one or more strings, not {values!r}")
        self.values = list(values)


@public("roost.util.scheduling_strategies")
class In(_Operator):
    """Matches a node whose label has one of these values."""

    _negated = False


@public("roost.util.scheduling_strategies")
class NotIn(_Operator):
    """Matches a node whose label is missing, or has none of these values."""

    _negated = True


class _Presence:
    """The base of Ray's conditions on a label's presence, which exist here only to be imported."""

    def __init__(self) -> NoReturn:
        raise NotImplementedError(f"Roost does not support {type(self).__name__}: use In or NotIn")


@public("roost.util.scheduling_strategies")
class Exists(_Presence):
    """Ray's condition that a label is present. Making one raises NotImplementedError."""


@public("roost.util.scheduling_strategies")
class DoesNotExist(_Presence):
    """Ray's condition that a label is missing. Making one raises NotImplementedError."""


@public("roost.util.scheduling_strategies")
class NodeLabelSchedulingStrategy:
    """A `scheduling_strategy` that runs a task or actor on a node whose labels match `hard`.

    It does what the option `label_selector` does. `soft` is not supported.
    """

    def __init__(
        self, hard: Mapping[str, In | NotIn], *, soft: Mapping[str, In | NotIn] | None = None
    ) -> None:
        if soft:
            raise NotImplementedError("Roost does not support NodeLabelSchedulingStrategy's soft")
        if not isinstance(hard, Mapping) or not hard:
            raise ValueError(f"hard must map labels to In or NotIn, not be {hard!r}")
        self._hard = tuple(_requirement(key, operator) for key, operator in hard.items())


def requirements_of(strategy: object) -> tuple[Requirement, ...]:
    """Return the label requirements that a strategy adds to a shape."""
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        return (Requirement(NODE_ID_LABEL, (strategy.node_id,), negated=False),)
    return strategy._hard if isinstance(strategy, NodeLabelSchedulingStrategy) else ()


def preference_of(strategy: object) -> Preference | None:
    """Return the preference among nodes that a strategy states, if it states one."""
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and strategy.soft:
        return Preference(node_id=strategy.node_id, spills=strategy._spill_on_unavailable)
    return Preference(spread=True) if strategy == SPREAD else None


@plain_errors()
def _requirement(key: str, operator: object) -> Requirement:
    if not isinstance(operator, _Operator):
        raise ValueError(f"the label {key} must map to In or NotIn, not to {operator!r}")
    for value in operator.values:
        checked_labels({key: value})
    # A selector's text cannot say any other comparison with an empty value.
    if "" in operator.values and (operator._negated or any(operator.values)):
        raise ValueError(f"the label {key} can be compared with an empty value only by In('')")
    return Requirement(key, tuple(sorted(set(operator.values))), operator._negated)
