"""The values of `scheduling_strategy` that choose among nodes, and what they mean to the GCS.

The strategy for a placement group is in `placement_groups`.
"""

import re
from collections.abc import Mapping
from typing import Any

from roost._pickled import public
from roost._unsupported import refusal
from roost.core.model.labels import NODE_ID_LABEL, Requirement, Selector, checked_labels, presence
from roost.internal.types_pb2 import Preference
from roost.sdk.api.plain_errors import plain_errors

SPREAD = "SPREAD"
_CONDITIONS = "In, NotIn, Exists or DoesNotExist"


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
            raise NotImplementedError(refusal("_fail_on_unavailable"))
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
    """The base of the conditions on whether a node has a label at all."""

    _negated: bool


@public("roost.util.scheduling_strategies")
class Exists(_Presence):
    """Matches a node that has the label, with any value."""

    _negated = False


@public("roost.util.scheduling_strategies")
class DoesNotExist(_Presence):
    """Matches a node that lacks the label."""

    _negated = True


_Conditions = Mapping[str, In | NotIn | Exists | DoesNotExist]


@public("roost.util.scheduling_strategies")
class NodeLabelSchedulingStrategy:
    """A `scheduling_strategy` that runs a task or actor on a node whose labels match `hard`.

    Among those that have room, or could be launched, it prefers one that matches all of `soft` too.
    """

    _soft: Selector = ()

    def __init__(self, hard: _Conditions | None, *, soft: _Conditions | None = None) -> None:
        self._hard, self._soft = _selector("hard", hard), _selector("soft", soft)
        if not hard and not soft:
            raise ValueError("hard and soft cannot both be empty")


def requirements_of(strategy: object) -> tuple[Requirement, ...]:
    """Return the label requirements that a strategy adds to a shape."""
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        return (Requirement(NODE_ID_LABEL, (strategy.node_id,), negated=False),)
    return strategy._hard if isinstance(strategy, NodeLabelSchedulingStrategy) else ()


def soft_labels_of(strategy: object) -> Selector:
    """Return the labels that a strategy prefers, and can do without."""
    return strategy._soft if isinstance(strategy, NodeLabelSchedulingStrategy) else ()


def preference_of(strategy: object) -> Preference | None:
    """Return the preference among nodes that a strategy states, if it states one."""
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and strategy.soft:
        return Preference(node_id=strategy.node_id, spills=strategy._spill_on_unavailable)
    return Preference(spread=True) if strategy == SPREAD else None


@plain_errors()
def _selector(name: str, conditions: _Conditions | None) -> Selector:
    if not isinstance(conditions, Mapping | None):
        raise ValueError(f"{name} must map labels to {_CONDITIONS}, not be {conditions!r}")
    # Every node has an id.
    return tuple(
        _requirement(key, operator)
        for key, operator in (conditions or {}).items()
        if not (key == NODE_ID_LABEL and isinstance(operator, Exists))
    )


def _requirement(key: str, operator: object) -> Requirement:
    if isinstance(operator, _Presence):
        return presence(key, operator._negated)
    if not isinstance(operator, _Operator):
        raise ValueError(f"the label {key} must map to {_CONDITIONS}, not to {operator!r}")
    for value in operator.values:
        checked_labels({key: value})
    # A selector's text cannot say any other comparison with an empty value.
    if "" in operator.values and (operator._negated or any(operator.values)):
        raise ValueError(f"the label {key} can be compared with an empty value only by In('')")
    return Requirement(key, tuple(sorted(set(operator.values))), operator._negated)
