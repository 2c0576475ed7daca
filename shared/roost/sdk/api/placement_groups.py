"""Placement groups, and the scheduling strategy that runs work in one.

The GCS keeps the groups. Creating and removing one go through the session's `GroupCalls`, which
often need not wait for its answer.
"""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from roost._pickled import public
from roost._unsupported import refusal, refuse_member
from roost.core.model.quantities import to_numbers
from roost.core.model.shapes import ANY_BUNDLE, Shape, Strategy, check_bundles
from roost.core.model.states import GroupState
from roost.exceptions import GetTimeoutError, TaskPlacementGroupRemoved
from roost.internal.calls_pb2 import Call, Name
from roost.internal.types_pb2 import GroupSpec
from roost.protocol import Value, WatchGroup
from roost.sdk.api import node_pins, objects
from roost.sdk.api.ids import PlacementGroupID
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client import runtime, values
from roost.sdk.client.refs import ObjectRef
from roost.system.ids import new_id
from roost.v1.status_pb2 import Group

_SCHEDULING_STATES = {"CREATED": "FINISHED", "REMOVED": "REMOVED"}


@public("roost.util.placement_group")
class PlacementGroup:
    """A handle to bundles of resources that are reserved together, or not at all.

    `placement_group` makes one. Run work in it with `PlacementGroupSchedulingStrategy`.
    """

    # It is known whenever the bundles are.
    _preemptible = False

    def __init__(self, id: PlacementGroupID, *, _bundles: Sequence[Shape] | None = None) -> None:
        self.id = id
        self._known_bundles = _bundles

    if not TYPE_CHECKING:
        __getattr__ = refuse_member

    def ready(self) -> "ObjectRef[PlacementGroup]":
        """Return a reference that is ready once the group is placed. Its value is the group."""
        session = runtime.session()
        value = Value(values.dump(_OncePlaced(self.id), "a group").data)
        ref: ObjectRef[PlacementGroup] = ObjectRef(session.new_id(), session, is_new=True)
        session.send(WatchGroup(ref._id, self.id.hex(), value))
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Wait until the group is placed. Return False if the time runs out, or it is removed."""
        if runtime.session().group_calls.was_just_placed(self.id.hex()):
            return True
        try:
            objects.get(self.ready(), timeout=timeout_seconds)
        except GetTimeoutError:
            # The time may have been too short even to ask.
            if runtime.session().is_quiet:
                return False
            return _read(self.id.hex()).state == GroupState.CREATED
        except TaskPlacementGroupRemoved:
            return False
        return True

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """The resources of each bundle, in order."""
        return [to_numbers(bundle.amounts) for bundle in self._bundles()]

    @property
    def bundle_count(self) -> int:
        """The number of bundles."""
        return len(self._bundles())

    def _bundles(self) -> Sequence[Shape]:
        if self._known_bundles is None:
            group = _read(self.id.hex())
            self._preemptible, self._known_bundles = group.preemptible, _shapes(group)
        return self._known_bundles

    def __getstate__(self) -> object:
        if session := runtime.process.session:
            session.group_calls.on_pickled(self.id.hex())
        return self.__dict__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"


class _OncePlaced:
    """The value of `ready()`, which unpickles as the group.

    Pickling the group itself would make later messages wait for the GCS's answer. This need not, as
    nobody gets the value before that answer.
    """

    def __init__(self, id: PlacementGroupID) -> None:
        self._id = id

    def __reduce__(self) -> tuple[object, ...]:
        return PlacementGroup, (self._id,)


@public("roost.util.scheduling_strategies")
class PlacementGroupSchedulingStrategy:
    """A `scheduling_strategy` that runs a task or actor in a bundle of a placement group.

    The index -1 means any bundle. With `placement_group_capture_child_tasks`, the tasks and actors
    that the work submits run in the group too. The group "default" is the one that captures the
    submitter's work, if any does.
    """

    def __init__(
        self,
        placement_group: PlacementGroup | Literal["default"] | None,
        placement_group_bundle_index: int = ANY_BUNDLE,
        placement_group_capture_child_tasks: bool | None = None,
    ) -> None:
        if placement_group not in (None, "default"):
            _check_group(placement_group)
        if not isinstance(placement_group_bundle_index, Integral):
            raise TypeError(f"a bundle index must be an int, not {placement_group_bundle_index!r}")
        self.placement_group: PlacementGroup | Literal["default"] | None = placement_group
        self.placement_group_bundle_index: int = int(placement_group_bundle_index)
        self.placement_group_capture_child_tasks: bool | None = placement_group_capture_child_tasks


@public("roost.util.placement_group")
@plain_errors()
def placement_group(
    bundles: list[dict[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    *,
    bundle_label_selector: list[dict[str, str]] | None = None,
    priority: int | None = None,
    preemptible: bool | None = None,
    topology_strategy: object = None,
) -> PlacementGroup:
    """Ask for bundles of resources that are reserved together, and return the group.

    This does not wait for the group to be placed: use its `ready` or `wait`. `strategy` is "PACK",
    which is the default, "SPREAD", "STRICT_PACK" or "STRICT_SPREAD". `bundle_label_selector` has
    one selector for each bundle. The group ends with its job, unless `lifetime` is "detached".
    Roost may stop a `preemptible` group as a whole, with the work in it, and place it again later.
    """
    if topology_strategy:
        raise NotImplementedError(refusal("topology_strategy"))
    shapes = parse_bundles(bundles, bundle_label_selector)
    if lifetime not in (None, "detached"):
        raise ValueError(f"lifetime is {lifetime!r}; it must be None or 'detached'")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a str, not {name!r}")
    if not isinstance(priority, Integral | None):
        raise TypeError(f"priority must be an int, not {priority!r}")
    if not isinstance(preemptible, bool | None):
        raise TypeError(f"preemptible must be a bool, not {preemptible!r}")
    spec = GroupSpec(
        name=name,
        strategy=Strategy.PACK if strategy is None else Strategy.parse(strategy),
    )
    default = runtime.session().job.options.preemptible
    spec.preemptible = default if preemptible is None else preemptible
    return create_group(spec, shapes, bool(lifetime), priority)


def create_group(
    spec: GroupSpec, shapes: list[Shape], detached: bool, priority: int | None
) -> PlacementGroup:
    """Create a group from its checked bundles, and a spec that lacks only them and its job."""
    session, spec.id = runtime.session(), new_id()
    spec.bundles.extend(shape.to_proto() for shape in shapes)
    spec.namespace, spec.creator_id = session.job.namespace, session.job.id
    spec.priority = session.job.options.priority if priority is None else priority
    spec.job_id = "" if detached else session.job.id
    session.group_calls.create(spec, request=(spec.strategy, *shapes))
    return _handle(spec, shapes)


@public("roost.util.placement_group")
def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Free a group's bundles, and end the tasks and actors in them."""
    _check_group(placement_group)
    runtime.session().group_calls.remove(placement_group.id.hex())


@public("roost.util.placement_group")
def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Return the group of that name in this job's namespace, or raise ValueError."""
    if not placement_group_name:
        raise ValueError("a group's name cannot be empty")
    session = runtime.session()
    name = Name(name=placement_group_name, namespace=session.job.namespace)
    group = session.call(Call(find_group=name)).group
    return _handle(group, _shapes(group))


@public("roost.util.placement_group")
def get_current_placement_group() -> PlacementGroup | None:
    """Return the group that the running task or actor is in, or None."""
    group_id = runtime.process.assigned.group_id
    return _group_of(group_id) if group_id else None


@public("roost.util.placement_group")
def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Return a dict that describes the group, or with no argument all such dicts by id."""
    if placement_group is not None:
        _check_group(placement_group)
        return group_row(_read(placement_group.id.hex()))
    groups = runtime.session().call(Call(list_groups=True)).status.groups
    return {group.id: group_row(group) for group in groups}


def parse_bundles(bundles: object, selectors: object) -> list[Shape]:
    """Check a user's bundles and their label selectors, and return their shapes."""
    if not isinstance(bundles, list):
        raise ValueError(f"bundles must be a list of dicts, not {bundles!r}")
    selectors = selectors or [None] * len(bundles)
    if not isinstance(selectors, list) or len(selectors) != len(bundles):
        raise ValueError(f"bundle_label_selector must be a list of {len(bundles)}, as bundles is")
    shapes = []
    for index, (bundle, selector) in enumerate(zip(bundles, selectors, strict=True)):
        if not isinstance(bundle, Mapping):
            raise ValueError(f"bundle {index} must map resources to amounts, not be {bundle!r}")
        try:
            shapes.append(_bundle_of(Shape.parse(bundle, selector)))
        except ValueError as error:
            raise ValueError(f"bundle {index}: {error}") from None
    check_bundles(shapes)
    return shapes


def _bundle_of(shape: Shape) -> Shape:
    """Return the shape with its node pins as selectors. Some resource must be left to reserve."""
    bundle = node_pins.resolved(shape)
    if shape.amounts and not bundle.amounts:
        raise ValueError(f"{shape} only picks a node: add a resource for the bundle to reserve")
    return bundle


def _check_group(group: object) -> None:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"expected a PlacementGroup, not {group!r}")


@functools.lru_cache(maxsize=1)
def _group_of(group_id: str) -> PlacementGroup:
    """Return a handle to the group. It is cached, so that its bundles are read only once."""
    return PlacementGroup(PlacementGroupID(group_id))


def _handle(group: Group | GroupSpec, bundles: Sequence[Shape]) -> PlacementGroup:
    handle = PlacementGroup(PlacementGroupID(group.id), _bundles=bundles)
    handle._preemptible = group.preemptible
    return handle


def _read(group_id: str) -> Group:
    return runtime.session().call(Call(get_group=group_id)).group


def _shapes(group: Group) -> list[Shape]:
    return [Shape.parse(dict(b.resources), dict(b.label_selector)) for b in group.bundles]


def group_row(group: Group) -> dict[str, Any]:
    """Return a group as `placement_group_table` shows it."""
    latency_ms = group.placed_after_s * 1000
    return {
        "placement_group_id": group.id,
        "name": group.name,
        "bundles": {index: dict(b.resources) for index, b in enumerate(group.bundles)},
        "bundles_to_node_id": {index: b.node_id for index, b in enumerate(group.bundles)},
        "strategy": group.strategy,
        "state": group.state,
        "stats": {
            "end_to_end_creation_latency_ms": latency_ms,
            "scheduling_latency_ms": latency_ms,
            "scheduling_state": _SCHEDULING_STATES.get(group.state, "NO_RESOURCES"),
        },
    }
