"""Turns checked options into what the cluster schedules by: a shape, and then a task class.

It runs in the process that submits the work. It may upload a runtime environment, and ask the GCS
about a group or a pinned node.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack

from roost.core.fit.resources import check_fits_group
from roost.core.model.labels import Selector, parse_selector
from roost.core.model.quantities import CPU
from roost.core.model.shapes import ANY_BUNDLE, Shape
from roost.internal import types_pb2
from roost.protocol import Environment
from roost.sdk.api import node_pins, strategies
from roost.sdk.api.options import AMOUNT_OPTIONS, Options
from roost.sdk.api.placement_groups import (
    PlacementGroup,
    PlacementGroupSchedulingStrategy,
    get_current_placement_group,
)
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client import runtime
from roost.sdk.runtime_env.environments import environment_of

# As in Ray, `accelerator_type` asks for this much of a resource that is named after the type.
_ACCELERATOR_SHARE = 0.001


def states_resources(options: Options) -> bool:
    """True if the options name CPUs, GPUs or custom resources. Memory alone does not count."""
    stated = options.keys() & {"num_cpus", "num_gpus", "accelerator_type"}
    return bool(stated or options.get("resources"))


@plain_errors()
def shape_of(options: Options, default_cpus: int) -> Shape:
    """Return the resources and the label selector that the options ask for."""
    amounts = {CPU: default_cpus, **options.get("resources", {})}
    amounts |= {name: options[key] for name, key in AMOUNT_OPTIONS.items() if key in options}
    if "accelerator_type" in options:
        amounts[f"accelerator_type:{options['accelerator_type']}"] = _ACCELERATOR_SHARE
    return Shape.parse(amounts, options.get("label_selector"))


class SchedulingSpec(NamedTuple):
    """Where and how a task or actor runs. It is the same for all calls with the same options."""

    # A serialized TaskClass.
    task_class: bytes
    environment: Environment | None
    capture_children: bool


@plain_errors()
def spec_of(options: Options, job_id: str, shape: Shape, to_place: Shape) -> SchedulingSpec:
    """Return the spec for these options. Raises ValueError if they can never fit their bundle.

    `shape` is what the work uses as it runs, and `to_place` what must be free for it to start.
    """
    environment = environment_of(options.get("runtime_env"), options.get("lifetime") == "detached")
    chosen = options.get("scheduling_strategy")
    shape = _with_labels(shape, chosen, options.get("fallback_strategy", ()))
    task_class = types_pb2.TaskClass(
        job_id=job_id,
        shape=shape.to_proto(),
        priority=options.get("priority", runtime.session().job.options.priority),
        preference=strategies.preference_of(chosen),
    )
    if environment:
        task_class.environment = hashlib.sha256(msgpack.encode(environment)).hexdigest()[:32]
    capture, preemptible = False, runtime.session().job.options.preemptible
    strategy = _strategy_of(options)
    if strategy and isinstance(strategy.placement_group, PlacementGroup):
        group, index = strategy.placement_group, strategy.placement_group_bundle_index
        check_fits_group(node_pins.resolved(to_place), group._bundles(), index)
        task_class.bundle.group_id, task_class.bundle.index = group.id.hex(), index
        preemptible = group._preemptible
        capture = strategy.placement_group_capture_child_tasks or False
        if strategy.placement_group_capture_child_tasks is None:
            capture = capturing_group_id() == group.id.hex()
    task_class.preemptible = options.get("preemptible", preemptible)
    return SchedulingSpec(task_class.SerializeToString(deterministic=True), environment, capture)


def _with_labels(shape: Shape, strategy: object, fallbacks: Sequence[Options]) -> Shape:
    """Return the shape with its node pins, its strategy's labels, and its fallbacks.

    A fallback replaces only the `label_selector`. Soft labels count for less than that order.
    """
    choices: list[Selector] = [()]
    if fallbacks:
        later = (parse_selector(each["label_selector"]) for each in fallbacks)
        shape, choices = Shape(shape.amounts), [tuple(shape.requirements()), *later]
    if soft := strategies.soft_labels_of(strategy):
        choices = [each for choice in choices for each in ((*choice, *soft), choice)]
    shape = node_pins.narrowed(node_pins.resolved(shape), strategies.requirements_of(strategy))
    return shape.with_choices(choices) if fallbacks or soft else shape


def capturing_group_id() -> str:
    """Return the id of the group that the running task's children go to, or "" for none."""
    if not (group_id := runtime.process.assigned.group_id):
        return ""
    running = runtime.process.actor.constructor if runtime.process.actor else runtime.current()
    return group_id if running and running.task.capture_children else ""


def _strategy_of(options: Options) -> PlacementGroupSchedulingStrategy | None:
    """Return the group and bundle to run in, from either form of the options or by capture."""
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    index = options.get("placement_group_bundle_index", ANY_BUNDLE)
    capture = options.get("placement_group_capture_child_tasks")
    if strategy is not None and isinstance(group, PlacementGroup):
        raise ValueError("give scheduling_strategy or placement_group, and not both")
    if strategy is None and group == "default":
        group = get_current_placement_group() if capturing_group_id() else None
    if strategy is None and group is not None:
        return PlacementGroupSchedulingStrategy(group, index, capture)
    if index != ANY_BUNDLE or capture:
        raise ValueError("the options placement_group_* need the option placement_group")
    if not isinstance(strategy, PlacementGroupSchedulingStrategy):
        return None
    if strategy.placement_group != "default":
        return strategy
    return PlacementGroupSchedulingStrategy(
        get_current_placement_group() if capturing_group_id() else None,
        strategy.placement_group_bundle_index,
        strategy.placement_group_capture_child_tasks,
    )
