"""Turns a Ray cluster's model and diagnosis into messages of the public API."""

from roost.core.model.spec import MAX_WORKERS
from roost.core.model.states import DemandKind
from roost.core.views import status as views
from roost.core.views.holdings import add_holders
from roost.ray_cluster.findings import Diagnosis, RayDemand, RayFinding
from roost.ray_cluster.model import RayModel
from roost.ray_cluster.occupancy import OBJECT_STORE
from roost.ray_cluster.requests import NODE_RESOURCE
from roost.v1.control_plane_pb2 import GetStatusResponse
from roost.v1.status_pb2 import Node, Waiting

_BUNDLES_SHOWN = 20


def is_offered(resource: str) -> bool:
    """False for the resources by which Ray only names a node or sizes its object store."""
    return resource != OBJECT_STORE and not resource.startswith(NODE_RESOURCE)


def status_of_nodes(model: RayModel) -> GetStatusResponse:
    """Return a status with the live nodes and their types. Call it before the diagnosis."""
    state = model.state
    status = GetStatusResponse(time_ms=model.reading.time_ms, max_workers=MAX_WORKERS)
    if state.knows_node_types:
        status.node_types.extend(views.node_type(state, each) for each in state.spec.node_types)
        status.max_workers = state.spec.max_workers
        status.price_per_hour = views.price_per_hour(state)
        for node_type in status.node_types:
            for name in [name for name in node_type.resources if not is_offered(name)]:
                del node_type.resources[name]
    status.nodes.extend(_node(model, id) for id in model.nodes)
    return status


def _node(model: RayModel, id: str) -> Node:
    """Return a node with its holders, and without what the model had to make up."""
    state = model.state
    node = state.nodes.live[id]
    shown = views.node(node, model.reading.time_ms)
    shown.ClearField("idle_s")
    shown.address = model.nodes[id].host
    shown.object_store_memory = shown.total.get(OBJECT_STORE, 0)
    if shown.type and not shown.head and not state.knows_node_types:
        # Only a node that Ray's autoscaler launched has a type.
        shown.instance_id = model.short_id(id)
    for name in [name for name in shown.total if not is_offered(name)]:
        del shown.total[name], shown.available[name]
    add_holders(state, node, shown, model.reading.time_ms)
    for holder in shown.holders:
        for each in (holder, *holder.members):
            each.kind, each.name = model.holders.get(each.id, (each.kind, each.name))
            each.job_id = ""
    return shown


def add_waiting(status: GetStatusResponse, diagnosis: Diagnosis) -> None:
    """Add all that waits. A fix ends with where each bundle fits, which its words may refer to."""
    for subject, finding in diagnosis.entries:
        entry = waiting_of(subject, finding, diagnosis.time_ms)
        placements = finding.assignment if subject.kind == DemandKind.GROUP else ()
        for each in placements[:_BUNDLES_SHOWN]:
            devices = f", with {each.devices}" if each.shares else ""
            entry.fix += f"\nBundle {each.bundle}, {each.shape}, fits on {each.node}{devices}."
        if len(placements) > _BUNDLES_SHOWN:
            entry.fix += "\n`roost why --ray ADDRESS --json` lists the others."
        status.waiting.append(entry)


def waiting_of(subject: RayDemand, finding: RayFinding, now_ms: int) -> Waiting:
    """Return the entry in the form that a Roost cluster's `why` has."""
    return Waiting(
        id=subject.id,
        kind=subject.kind,
        name=subject.name,
        count=finding.times,
        reason=finding.code,
        outlook=finding.outlook,
        detail=finding.wording.detail,
        fix=finding.wording.fix,
        waiting_s=max(now_ms - subject.since_ms, 0) / 1000 if subject.since_ms else 0,
        job_id=subject.job_id,
    )
