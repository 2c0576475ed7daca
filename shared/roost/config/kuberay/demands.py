"""Checks that a cluster can run what its own manifest starts: Serve replicas or an entrypoint.

The check runs the core's planner on the spec, as `roost plan` does.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from roost.config.findings import Finding, error_finding, warning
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
    """A deployment's replicas or a job's entrypoint, with where the manifest declares it."""

    # `times` is 0 for a deployment that starts with no replica.
    entry: WorkloadTasks | WorkloadGroups
    location: YamlValue
    # What messages call it, as in "a replica of app/Model".
    what: str
    # False where the file is silent, and the application's code may ask for less.
    stated: bool = True


def units_of(value: YamlValue, default: int = 0) -> int:
    """Return a plain number in resource units."""
    with value.locating_errors():
        return to_units(value.number(default), value.name)


def fit_findings(
    spec: ClusterSpec, demands: Sequence[ManifestDemand], detects_cpu: bool
) -> Iterator[Finding]:
    """Yield a finding for each demand that fits no node type, or would be left waiting."""
    asking = [demand for demand in demands if _needs_anything(demand)]
    if not asking or spec.types[spec.head_type].suspended:
        return
    # The planner is slow to import, and most files have no workload.
    from roost.core.views.preview import preview

    # A deployment that starts with no replica is tried once, last, to see that it could ever run.
    asking.sort(key=lambda demand: not demand.entry.times)
    with asking[0].location.locating_errors():
        outcome = preview(spec, [d.entry._replace(times=d.entry.times or 1) for d in asking])
    by_name = {demand.entry.name: demand for demand in asking}
    for reason in outcome.waiting:
        demand = by_name[reason.demand]
        if reason.code is ReasonCode.NO_NODE_TYPE:
            yield _fits_no_type(spec, demand, reason.detail, reason.fix, detects_cpu)
        elif reason.outlook is Outlook.NEVER or demand.entry.times:
            total = demand.entry.times
            count = f" ({reason.times:,} of {total:,})" if total > 1 else ""
            message = f"{demand.what} would wait{count}: {reason.detail.rstrip('.')}"
            is_full = reason.code is ReasonCode.BUSY and not _shapes(demand.entry)[0].per_node
            fix = _more_capacity_fix(spec) if is_full else reason.fix
            yield warning(demand.location, message, fix)


def _needs_anything(demand: ManifestDemand) -> bool:
    return any(shape != Shape() for shape in _shapes(demand.entry))


def _shapes(entry: WorkloadTasks | WorkloadGroups) -> Sequence[Shape]:
    return entry.bundles if isinstance(entry, WorkloadGroups) else [entry.shape]


def _fits_no_type(
    spec: ClusterSpec, demand: ManifestDemand, detail: str, fix: str, detects_cpu: bool
) -> Finding:
    """Return the finding for a demand that fits no node type.

    It is only a warning if the code may ask for less, or a Ray node might detect what is missing.
    """
    message = f"{demand.what} fits no node type: {detail.rstrip('.')}"
    if not demand.stated:
        return warning(demand.location, message, "State what it needs under ray_actor_options.")
    if detected := _undeclared_but_detected(spec, set(_shapes(demand.entry)), detects_cpu):
        effect = "none is started for it" if spec.autoscaling else "under Roost none offers it"
        return warning(
            demand.location,
            f"{message}. A running Ray node may detect {detected}, but no group declares it, so "
            f"{effect}",
            f"Declare {detected} on the group that has it.",
        )
    return error_finding(demand.location, message, fix)


def _undeclared_but_detected(
    spec: ClusterSpec, shapes: set[Shape], detects_cpu: bool
) -> str | None:
    """Return a resource or label that the shapes need, and that a Ray node may detect by itself."""
    types = spec.node_types
    resources = {name for shape in shapes for name, _ in shape.amounts}
    labels = {requirement.key for shape in shapes for requirement in shape.requirements()}
    declared_resources = {name for node_type in types for name in node_type.resources}
    declared_labels = {key for node_type in types for key in node_type.labels}
    undeclared = [
        name for name in resources - declared_resources if name.startswith(_DETECTED_PREFIXES)
    ]
    undeclared += [key for key in labels - declared_labels if key.startswith(_DETECTED_LABELS)]
    if MEMORY in resources and any(MEMORY not in each.expected_resources for each in types):
        undeclared.append(MEMORY)
    if CPU in resources and detects_cpu:
        undeclared.append(CPU)
    return min(undeclared, default=None)


def _more_capacity_fix(spec: ClusterSpec) -> str:
    """Return the fix for a busy cluster. The planner's own is to wait, but a replica never ends."""
    if spec.autoscaling:
        return "Raise maxReplicas of a group that can hold it, or ask for less."
    return "Raise replicas of a group that can hold it, or set enableInTreeAutoscaling to true."
