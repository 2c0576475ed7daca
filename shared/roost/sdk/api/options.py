"""Checks the options of tasks, actors and methods, as `remote` and `.options()` take them.

`TASK`, `ACTOR` and `METHOD` map each option's name to its check. `init` and Serve use the same
checks for their own arguments.
"""

import difflib
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any

from roost._unsupported import refusal
from roost.core.model.errors import InvalidInput
from roost.core.model.escapes import escaped
from roost.core.model.labels import parse_selector
from roost.core.model.quantities import CPU, GPU, MEMORY, to_units
from roost.core.model.shapes import ANY_BUNDLE
from roost.sdk.api import strategies
from roost.sdk.api.placement_groups import (
    PlacementGroup,
    PlacementGroupSchedulingStrategy,
)
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.runtime_env.validation import check_runtime_env

Options = dict[str, Any]
# A check takes an option's name and value, and raises if that is wrong. It returns None, or else
# what to keep in the value's place.
Check = Callable[[str, Any], object]

MAX_RETURNS = 100_000
_INT32 = 2**31 - 1
AMOUNT_OPTIONS = {CPU: "num_cpus", GPU: "num_gpus", MEMORY: "memory"}
_STRATEGIES = (
    PlacementGroupSchedulingStrategy,
    strategies.NodeAffinitySchedulingStrategy,
    strategies.NodeLabelSchedulingStrategy,
)
# Ray has these options, and Roost takes only None or False for them.
_UNSUPPORTED = frozenset(
    {
        "_actor_generator_backpressure_num_objects",
        "_metadata",
        "_num_objects_per_yield",
        "enable_tensor_transport",
        "object_store_memory",
        "tensor_transport",
    }
)


def whole_number(least: int, most: int = _INT32) -> Check:
    """Return a check for an int from `least` to `most`."""

    def check(name: str, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an int, not {value!r}")
        if not least <= int(value) <= most:
            raise ValueError(f"{name} is {value}; it must be from {least} to {most}")

    return check


def _of_type(kind: type) -> Check:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")

    return check


def _check_amount(name: str, value: Any) -> Any:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    # Programs write `num_gpus=use_gpu`.
    amount = int(value) if isinstance(value, bool) else value
    to_units(amount, name)
    return amount


def _check_resources(name: str, value: Any) -> None:
    _of_type(dict)(name, value)
    for resource, option in AMOUNT_OPTIONS.items():
        if resource in value:
            raise ValueError(f"{name} cannot hold {resource!r}: use the option {option}")


def _check_labels(name: str, value: Any) -> dict[str, str]:
    _of_type(dict)(name, value)
    if not all(isinstance(each, str) for each in (*value, *value.values())):
        raise TypeError(f"{name} must have only str keys and values, not {value!r}")
    return dict(value)


def _check_name(name: str, value: Any) -> None:
    _of_type(str)(name, value)
    if not value:
        raise ValueError(f"{name} cannot be empty")


def _check_num_returns(name: str, value: Any) -> None:
    if value not in ("streaming", "dynamic"):
        whole_number(0, MAX_RETURNS)(name, value)


def _check_backpressure(name: str, value: Any) -> None:
    whole_number(-1)(name, value)
    if not value:
        raise ValueError(f"{name} cannot be 0: with 1, each item is made once the last is read")


def _check_concurrency_groups(name: str, value: Any) -> None:
    _of_type(dict)(name, value)
    for group, limit in value.items():
        _check_name(f"a name in {name}", group)
        whole_number(1)(f"{name}[{group!r}]", limit)


def _check_retry_exceptions(name: str, value: Any) -> None:
    if not isinstance(value, bool) and not (
        isinstance(value, list | tuple)
        and all(isinstance(kind, type) and issubclass(kind, Exception) for kind in value)
    ):
        raise TypeError(f"{name} must be a bool or a list of exception classes, not {value!r}")


def _check_strategy(name: str, value: Any) -> None:
    if value not in ("DEFAULT", strategies.SPREAD) and not isinstance(value, _STRATEGIES):
        kinds = ", ".join(kind.__name__ for kind in _STRATEGIES)
        raise ValueError(f"unknown {name} {value!r}; use 'DEFAULT', 'SPREAD' or one of {kinds}")


def _check_fallbacks(name: str, value: Any) -> list[Options]:
    _of_type(list)(name, value)
    for index, each in enumerate(value):
        if not isinstance(each, dict) or each.keys() != {"label_selector"}:
            raise ValueError(f"{name}[{index}] must be {{'label_selector': {{...}}}}, not {each!r}")
        try:
            parse_selector(each["label_selector"] or {})
        except InvalidInput as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
    return [{"label_selector": dict(each["label_selector"] or {})} for each in value]


def _check_group(name: str, value: Any) -> None:
    if value != "default":
        _of_type(PlacementGroup)(name, value)


def _check_lifetime(name: str, value: Any) -> None:
    if value not in ("detached", "non_detached"):
        raise ValueError(f"{name} is {value!r}; it must be None, 'detached' or 'non_detached'")


_SCHEDULING_CHECKS: dict[str, Check] = {
    "num_cpus": _check_amount,
    "num_gpus": _check_amount,
    "memory": _check_amount,
    "resources": _check_resources,
    "accelerator_type": _check_name,
    "label_selector": _of_type(dict),
    "fallback_strategy": _check_fallbacks,
    "priority": whole_number(-_INT32),
    "preemptible": _of_type(bool),
    "scheduling_strategy": _check_strategy,
    "placement_group": _check_group,
    "placement_group_bundle_index": whole_number(ANY_BUNDLE),
    "placement_group_capture_child_tasks": _of_type(bool),
    "runtime_env": check_runtime_env,
}
_CALL_CHECKS: dict[str, Check] = {
    "name": _of_type(str),
    "num_returns": _check_num_returns,
    "_generator_backpressure_num_objects": _check_backpressure,
    "retry_exceptions": _check_retry_exceptions,
    "_labels": _check_labels,
    # Either value is accepted: Roost keeps no record of single tasks, and has nothing that shows
    # one.
    "enable_task_events": _of_type(bool),
}
TASK = (
    _SCHEDULING_CHECKS
    | _CALL_CHECKS
    | {"max_retries": whole_number(-1), "max_calls": whole_number(0)}
)
METHOD = _CALL_CHECKS | {"max_task_retries": whole_number(-1), "concurrency_group": _check_name}
ACTOR = _SCHEDULING_CHECKS | {
    "name": _check_name,
    "namespace": _check_name,
    "lifetime": _check_lifetime,
    "get_if_exists": _of_type(bool),
    "max_restarts": whole_number(-1),
    "max_task_retries": whole_number(-1),
    "max_concurrency": whole_number(1),
    "concurrency_groups": _check_concurrency_groups,
    "max_pending_calls": whole_number(-1),
    "allow_out_of_order_execution": _of_type(bool),
    "_labels": _check_labels,
    "enable_task_events": _CALL_CHECKS["enable_task_events"],
}


@plain_errors()
def merged(base: Options, given: Mapping[str, Any], checks: Mapping[str, Check]) -> Options:
    """Check the given options, and return them on top of `base`. None restores a default."""
    chosen = base | dict(given)
    for name, value in given.items():
        if name not in checks:
            check_unknown(name, value, checks, _UNSUPPORTED, ValueError)
            del chosen[name]
        elif value is not None and (kept := checks[name](name, value)) is not None:
            chosen[name] = kept
    # None is kept for `placement_group`, where it says that a captured task leaves its parent's
    # group.
    return {
        name: int(value) if isinstance(value, Integral) and not isinstance(value, int) else value
        for name, value in chosen.items()
        if value is not None or name == "placement_group"
    }


def check_unknown(
    name: str,
    value: object,
    known: Collection[str],
    unsupported: Collection[str],
    error: type[Exception],
) -> None:
    """Raise for an option that is not known, unless it is Ray's and its value leaves it off."""
    if name in unsupported:
        if value is None or value is False:
            return
        raise NotImplementedError(refusal(name, f"the option {name}"))
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        raise error(f"unknown option {escaped(name)}; did you mean {close[0]}?")
    raise error(f"unknown option {escaped(name)}; the options here are {', '.join(sorted(known))}")
