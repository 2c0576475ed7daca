"""The options of tasks and actors: their checks, and the demand that they amount to."""

import difflib
import hashlib
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from msgspec import msgpack

from roost.core.fit.resources import check_fits_group
from roost.core.model.escapes import escaped
from roost.core.model.quantities import CPU, GPU, MEMORY, to_units
from roost.core.model.shapes import ANY_BUNDLE, Shape
from roost.internal import types_pb2
from roost.protocol import Environment
from roost.sdk.api import node_pins, strategies
from roost.sdk.api.groups import (
    PlacementGroup,
    PlacementGroupSchedulingStrategy,
    get_current_placement_group,
)
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client import runtime
from roost.sdk.runtime_env.environments import check_runtime_env, environment_of

Options = dict[str, Any]
# It raises, or returns None, or returns what to keep in the value's place.
Check = Callable[[str, Any], object]

MAX_RETURNS = 100_000
_INT32 = 2**31 - 1
_ACCELERATOR_SHARE = 0.001
_AMOUNT_OPTIONS = {CPU: "num_cpus", GPU: "num_gpus", MEMORY: "memory"}
_STRATEGIES = (
    PlacementGroupSchedulingStrategy,
    strategies.NodeAffinitySchedulingStrategy,
    strategies.NodeLabelSchedulingStrategy,
)
# Ray has these, and Roost takes only None or False for them.
_UNSUPPORTED = frozenset(
    {
        "_labels",
        "_metadata",
        "enable_tensor_transport",
        "fallback_strategy",
        "object_store_memory",
        "tensor_transport",
    }
)


def whole_number(least: int, most: int = _INT32) -> Check:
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
    for resource, option in _AMOUNT_OPTIONS.items():
        if resource in value:
            raise ValueError(f"{name} cannot hold {resource!r}: use the option {option}")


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


def _check_group(name: str, value: Any) -> None:
    if value != "default":
        _of_type(PlacementGroup)(name, value)


def _check_lifetime(name: str, value: Any) -> None:
    if value not in ("detached", "non_detached"):
        raise ValueError(f"{name} is {value!r}; it must be None, 'detached' or 'non_detached'")


_PLACING: dict[str, Check] = {
    "num_cpus": _check_amount,
    "num_gpus": _check_amount,
    "memory": _check_amount,
    "resources": _check_resources,
    "accelerator_type": _check_name,
    "label_selector": _of_type(dict),
    "priority": whole_number(-_INT32),
    "scheduling_strategy": _check_strategy,
    "placement_group": _check_group,
    "placement_group_bundle_index": whole_number(ANY_BUNDLE),
    "placement_group_capture_child_tasks": _of_type(bool),
    "runtime_env": check_runtime_env,
}
_CALLING: dict[str, Check] = {
    "name": _of_type(str),
    "num_returns": _check_num_returns,
    "_generator_backpressure_num_objects": _check_backpressure,
    "retry_exceptions": _check_retry_exceptions,
    # Either value holds: Roost keeps no record of single tasks, and has nothing that shows one.
    "enable_task_events": _of_type(bool),
}
TASK = _PLACING | _CALLING | {"max_retries": whole_number(-1), "max_calls": whole_number(0)}
METHOD = _CALLING | {"max_task_retries": whole_number(-1), "concurrency_group": _check_name}
ACTOR = _PLACING | {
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
    "enable_task_events": _CALLING["enable_task_events"],
}


@plain_errors()
def merged(base: Options, given: Mapping[str, Any], checks: Mapping[str, Check]) -> Options:
    """Checked options on top of earlier ones. None restores an option's default."""
    chosen = base | dict(given)
    for name, value in given.items():
        if name not in checks:
            check_unknown(name, value, checks, _UNSUPPORTED, ValueError)
            del chosen[name]
        elif value is not None and (kept := checks[name](name, value)) is not None:
            chosen[name] = kept
    # Here alone, None says something: that a captured task leaves its parent's group.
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
    """Raises, unless the option is one of Ray's and its value leaves the feature off."""
    if name in unsupported:
        if value is None or value is False:
            return
        raise NotImplementedError(f"Roost does not support the option {name}")
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        raise error(f"unknown option {escaped(name)}; did you mean {close[0]}?")
    raise error(f"unknown option {escaped(name)}; the options here are {', '.join(sorted(known))}")


def states_resources(options: Options) -> bool:
    stated = options.keys() & {"num_cpus", "num_gpus", "accelerator_type"}
    return bool(stated or options.get("resources"))


@plain_errors()
def shape_of(options: Options, default_cpus: int) -> Shape:
    amounts = {CPU: default_cpus, **options.get("resources", {})}
    amounts |= {name: options[key] for name, key in _AMOUNT_OPTIONS.items() if key in options}
    if "accelerator_type" in options:
        amounts[f"accelerator_type:{options['accelerator_type']}"] = _ACCELERATOR_SHARE
    return Shape.parse(amounts, options.get("label_selector"))


class Placing(NamedTuple):
    task_class: bytes
    environment: Environment | None
    capture_children: bool


@plain_errors()
def placing_of(options: Options, job_id: str, shape: Shape, to_place: Shape) -> Placing:
    """Refuses a request that can never fit the bundle that it names."""
    environment = environment_of(options.get("runtime_env"), options.get("lifetime") == "detached")
    chosen = options.get("scheduling_strategy")
    shape = node_pins.narrowed(node_pins.resolved(shape), strategies.requirements_of(chosen))
    task_class = types_pb2.TaskClass(
        job_id=job_id,
        shape=shape.to_proto(),
        priority=options.get("priority", runtime.session().job.options.priority),
        preference=strategies.preference_of(chosen),
    )
    if environment:
        task_class.environment = hashlib.sha256(msgpack.encode(environment)).hexdigest()[:32]
    capture = False
    if (strategy := _strategy_of(options)) and (group := strategy.placement_group):
        index = strategy.placement_group_bundle_index
        check_fits_group(node_pins.resolved(to_place), group._bundles(), index)
        task_class.bundle.group_id, task_class.bundle.index = group.id.hex(), index
        capture = strategy.placement_group_capture_child_tasks or False
        if strategy.placement_group_capture_child_tasks is None:
            capture = captured_by() == group.id.hex()
    return Placing(task_class.SerializeToString(deterministic=True), environment, capture)


def captured_by() -> str:
    """The id of the group that takes the running task's children, if there is one."""
    if not (group_id := runtime.process.assigned.group_id):
        return ""
    running = runtime.process.actor.constructor if runtime.process.actor else runtime.current()
    return group_id if running and running.task.capture_children else ""


def _strategy_of(options: Options) -> PlacementGroupSchedulingStrategy | None:
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    index = options.get("placement_group_bundle_index", ANY_BUNDLE)
    capture = options.get("placement_group_capture_child_tasks")
    if strategy is not None and isinstance(group, PlacementGroup):
        raise ValueError("give scheduling_strategy or placement_group, and not both")
    if strategy is None and group == "default":
        group = get_current_placement_group() if captured_by() else None
    if strategy is None and group is not None:
        return PlacementGroupSchedulingStrategy(group, index, capture)
    if index != ANY_BUNDLE or capture:
        raise ValueError("the options placement_group_* need the option placement_group")
    return strategy if isinstance(strategy, PlacementGroupSchedulingStrategy) else None
