"""What a RayService or RayJob runs by itself, and whether its cluster can hold that."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roost.config.findings import Finding
from roost.config.keys import mistake, warning
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, MEMORY, to_units
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec
from roost.core.model.workload import WorkloadGroups, WorkloadTasks

# Ray's nodes find these for themselves as they start, so a manifest cannot rule them out.
_DETECTED_PREFIXES = ("accelerator_type:", "node:", "TPU-", "object_store_memory")
_DETECTED_LABELS = "ray.io/"


class ManifestDemand(NamedTuple):
    # `times` is 0 for a deployment that starts with no replica.
    entry: WorkloadTasks | WorkloadGroups
    place: YamlValue
    # For people, as in "a replica of app/Model".
    what: str
    # False where the file is silent, and the application's code may ask for less.
    stated: bool = True


def units_of(value: YamlValue, default: int = 0) -> int:
    with value.blamed():
        return to_units(value.number(default), value.name)


def fit_findings(
    spec: ClusterSpec, demands: Sequence[ManifestDemand], detects_cpu: bool
) -> Iterator[Finding]:
    asking = [d for d in demands if any(s.amounts or s.selector for s in _shapes(d.entry))]
    if not asking or spec.types[spec.head_type].suspended:
        return
    # The planner is slow to import, and most files have no workload.
    from roost.core.views.preview import preview

    # What starts with no replica is still tried once, last, to see that it ever could.
    asking.sort(key=lambda demand: not demand.entry.times)
    with asking[0].place.blamed():
        outcome = preview(spec, [d.entry._replace(times=d.entry.times or 1) for d in asking])
    by_name = {demand.entry.name: demand for demand in asking}
    for waits in outcome.waiting:
        demand = by_name[waits.demand]
        if waits.code is ReasonCode.NO_NODE_TYPE:
            yield _fits_no_type(spec, demand, waits.detail, waits.fix, detects_cpu)
        elif waits.outlook is Outlook.NEVER or demand.entry.times:
            count = f" ({waits.times:,} of {demand.entry.times:,})" * (demand.entry.times > 1)
            message = f"{demand.what} would wait{count}: {waits.detail.rstrip('.')}"
            fix = _more_room(spec) if waits.code is ReasonCode.BUSY else waits.fix
            yield warning(demand.place, message, fix)


def _shapes(entry: WorkloadTasks | WorkloadGroups) -> Sequence[Shape]:
    return entry.bundles if isinstance(entry, WorkloadGroups) else [entry.shape]


def _fits_no_type(
    spec: ClusterSpec, demand: ManifestDemand, detail: str, fix: str, detects_cpu: bool
) -> Finding:
    message = f"{demand.what} fits no node type: {detail.rstrip('.')}"
    if not demand.stated:
        return warning(demand.place, message, "State what it needs under ray_actor_options.")
    if detected := _left_to_detection(spec, set(_shapes(demand.entry)), detects_cpu):
        effect = "none is started for it" if spec.autoscaling else "under Roost none offers it"
        return warning(
            demand.place,
            f"{message}. A running Ray node may detect {detected}, but no group declares it, so "
            f"{effect}",
            f"Declare {detected} on the group that has it.",
        )
    return mistake(demand.place, message, fix)


def _left_to_detection(spec: ClusterSpec, shapes: set[Shape], detects_cpu: bool) -> str | None:
    types = spec.node_types
    names = {name for shape in shapes for name, _ in shape.amounts}
    keys = {requirement.key for shape in shapes for requirement in shape.selector}
    undeclared = [
        *(n for n in names - {n for t in types for n in t.resources} if _is_detected(n)),
        *(k for k in keys - {k for t in types for k in t.labels} if k.startswith(_DETECTED_LABELS)),
        *({MEMORY} & names if any(MEMORY not in t.resources for t in types) else ()),
        *({CPU} & names if detects_cpu else ()),
    ]
    return min(undeclared, default=None)


def _is_detected(resource: str) -> bool:
    return resource.startswith(_DETECTED_PREFIXES)


def _more_room(spec: ClusterSpec) -> str:
    """The planner's fix for BUSY is to wait, but a replica never ends."""
    if spec.autoscaling:
        return "Raise maxReplicas of a group that can hold it, or ask for less."
    return "Raise replicas of a group that can hold it, or set enableInTreeAutoscaling to true."
