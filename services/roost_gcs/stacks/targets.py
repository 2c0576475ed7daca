"""Works out from the state which leases and drivers run for a subject, node by node."""

from collections.abc import Iterable
from typing import NamedTuple

from roost.core.model.names import is_called
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Job, LeaseDemand
from roost.core.state.nodes import Lease
from roost.core.state.submitted_jobs import whole_job
from roost.core.views.lookup import Subject, SubjectKind
from roost.internal.raylet_pb2 import NodeStacksRequest
from roost.v1.stacks_pb2 import ProcessStacks

DRIVER = "driver"
_MAX_LEASES = 500


class StackTargets(NamedTuple):
    """The request for each node, by its id and address, and how many leases are left out."""

    requests: dict[tuple[str, str], NodeStacksRequest]
    omitted: int


def targets_of_holder(state: State, id: str) -> StackTargets | None:
    """Return the work of the backlog or group with this id, if there is one."""
    if id not in state.backlogs and id not in state.groups.live:
        return None
    leases = (
        x for x in state.leases.values() if id in (x.demand_id, x.bundle and x.bundle.group_id)
    )
    return _targets(state, [], leases)


def targets_of_alias(state: State, query: str) -> StackTargets | None:
    """Return the work of the newest group of this name, or of the one holder whose id starts so."""
    named = [group.id for group in state.groups.live.values() if group.name == query]
    ids = named[-1:] or [x for x in (*state.groups.live, *state.backlogs) if x.startswith(query)]
    return targets_of_holder(state, ids[0]) if len(ids) == 1 else None


def targets_of(state: State, subject: Subject) -> StackTargets:
    ids, leases = set(subject.ids), state.leases.values()
    drivers = [job for job in state.jobs.live.values() if job.spec.home_id]
    match subject.kind:
        case SubjectKind.NODE:
            on_node = (lease for lease in leases if lease.node_id in ids)
            return _targets(state, [job for job in drivers if job.spec.home_id in ids], on_node)
        case SubjectKind.ACTOR:
            return _targets(state, [], (lease for lease in leases if lease.demand_id in ids))
        case SubjectKind.JOB:
            own = (lease for lease in leases if _is_for_jobs(state, lease, ids))
            return _targets(state, [job for job in drivers if job.id in ids], own)
        case SubjectKind.FUNCTION:
            running = [
                x for x in leases if is_called(state.leader_local.of(x).task_name, subject.name)
            ]
            # Only its host knows which method an actor runs.
            actors = (
                x for x in leases if x.kind == Actor.kind and _may_have(state, x, subject.name)
            )
            return _targets(state, [], running, candidates=actors, function=subject.name)
        case SubjectKind.TASK:
            node_id = subject.task.node_id if subject.task else ""
            on_node = (lease for lease in leases if lease.node_id == node_id)
            return _targets(state, [], (), candidates=on_node, task_id=subject.ids[0])


def _is_for_jobs(state: State, lease: Lease, ids: set[str]) -> bool:
    """True for the lease of these jobs' commands or work, or of an actor that one detached."""
    demand = state.lease_demand(lease.demand_id)
    return bool(demand and not ids.isdisjoint((demand.id, demand.job_id, demand.creator_id)))


def _may_have(state: State, lease: Lease, method: str) -> bool:
    """True unless the name of a method says that it is of another class than a lease's actor."""
    actor, class_name = state.actors.get(lease.demand_id), method.rpartition(".")[0]
    return bool(actor and class_name in ("", actor.spec.class_name))


def _targets(
    state: State,
    drivers: list[Job],
    leases: Iterable[Lease],
    *,
    candidates: Iterable[Lease] = (),
    task_id: str = "",
    function: str = "",
) -> StackTargets:
    """Return the requests for some drivers and leases.

    Hosts pick from `candidates` those that run the task or function. None is left out, as it might
    be the only one that does.
    """
    requests: dict[tuple[str, str], NodeStacksRequest] = {}

    def request_to(node_id: str) -> NodeStacksRequest:
        key = node_id, state.nodes.live[node_id].info.address
        return requests.setdefault(key, NodeStacksRequest(task_id=task_id, function=function))

    for job in drivers:
        if job.spec.home_id in state.nodes.live:
            entry = request_to(job.spec.home_id).drivers[job.id]
            _describe(state, entry, job.spec.home_id, whole_job(state, job))
            entry.kind = DRIVER
    chosen = list(leases)
    for lease in (*chosen[:_MAX_LEASES], *candidates):
        entry = request_to(lease.node_id).leases[lease.id]
        entry.kind, entry.id = lease.kind, lease.demand_id
        _describe(state, entry, lease.node_id, state.lease_demand(lease.demand_id))
    return StackTargets(requests, len(chosen[_MAX_LEASES:]))


def _describe(state: State, entry: ProcessStacks, node_id: str, demand: LeaseDemand | None) -> None:
    """Fill in what the state knows of a process. A revoked lease may have outlived its demand."""
    entry.node_id, entry.hostname = node_id, state.nodes.live[node_id].info.hostname
    if demand:
        entry.id, entry.name = demand.id, demand.name
        job = state.jobs.get(demand.job_id)
        entry.job_id = whole_job(state, job).id if job else demand.job_id
