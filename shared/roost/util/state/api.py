"""Lists, gets and summarises tasks, actors, nodes, jobs and groups, as Ray's state API does.

Every record has all its columns, whatever `detail` is. A list that lacks some records draws a
warning, and never an error, whatever `raise_on_missing_output` is.
"""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from roost.config.ray_jobs import job_info
from roost.internal.calls_pb2 import Call
from roost.sdk.client.refs import ObjectRef
from roost.task_records.rows import TASK_ID_CHARACTERS, RecordedState, TaskKind, TaskNeed
from roost.util.state import _records
from roost.util.state._cluster import ClusterReader, UnknownSubject
from roost.util.state._logs import get_log, list_logs
from roost.util.state._records import Filters
from roost.util.state.common import ActorState, JobState, NodeState, PlacementGroupState, TaskState
from roost.v1 import control_plane_pb2 as v1
from roost.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse

__all__ = [
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_placement_group",
    "get_task",
    "list_actors",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_placement_groups",
    "list_tasks",
    "summarize_actors",
    "summarize_tasks",
]

R = TypeVar("R")

# The cluster lowers this to the most that it lists.
_ALL_KEPT = 2**32 - 1
# The states of Roost's that each of Ray's stands for.
_STATES = {
    **dict.fromkeys(_records.WAITING_STATES.values(), (RecordedState.WAITING,)),
    "RUNNING": (RecordedState.RUNNING,),
    "FINISHED": (RecordedState.FINISHED,),
    "FAILED": (RecordedState.FAILED, RecordedState.CANCELLED),
}


def list_tasks(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[TaskState]:
    """Return the tasks that are kept and pass the filters, with the failed ones first."""
    filters = _records.checked(TaskState, filters, limit)
    equal = {column: str(value) for column, predicate, value in filters if predicate == "="}
    id = next((equal[key] for key in ("task_id", "actor_id", "job_id") if key in equal), "")
    states = _STATES.get(equal.get("state", "").upper(), tuple(RecordedState))
    request = ListTasksRequest(id=id.lower(), states=states)
    request.limit = _ALL_KEPT if filters else min(limit, _ALL_KEPT)
    try:
        found = ClusterReader(address, timeout).ask("ListTasks", request, ListTasksResponse)
    except UnknownSubject:
        return []
    tasks = list(map(_records.task_state, found.tasks))
    # A submitted job's own id stands for its drivers', which its tasks have.
    if any(task.job_id == equal.get("job_id") for task in found.tasks):
        tasks = [a for a, b in zip(tasks, found.tasks, strict=True) if b.job_id == equal["job_id"]]
        filters = [each for each in filters if each[:2] != ("job_id", "=")]
    unlisted = sum(found.omitted.get(state, 0) for state in states)
    return _limited(_records.matching(tasks, filters), limit, unlisted)


def list_actors(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[ActorState]:
    """Return the actors that pass the filters, with the live ones first."""
    filters = _records.checked(ActorState, filters, limit)
    return _limited(_records.matching(_actors(address, timeout), filters), limit)


def list_nodes(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[NodeState]:
    """Return the nodes that pass the filters, with the live ones first."""
    filters = _records.checked(NodeState, filters, limit)
    nodes = ClusterReader(address, timeout).call(Call(list_nodes=True)).status.nodes
    return _limited(_records.matching(map(_records.node_state, nodes), filters), limit)


def list_placement_groups(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[PlacementGroupState]:
    """Return the placement groups that pass the filters, with the live ones first."""
    filters = _records.checked(PlacementGroupState, filters, limit)
    groups = ClusterReader(address, timeout).call(Call(list_groups=True)).status.groups
    return _limited(_records.matching(map(_records.group_state, groups), filters), limit)


def list_jobs(
    address: str | None = None,
    filters: Filters | None = None,
    limit: int = 100,
    timeout: float = 30,
    detail: bool = False,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> list[JobState]:
    """Return the jobs that pass the filters, with the newest first."""
    filters = _records.checked(JobState, filters, limit)
    found = ClusterReader(address, timeout).ask(
        "ListJobs", v1.ListJobsRequest(), v1.ListJobsResponse
    )
    jobs = (JobState(**job_info(details)) for details in found.jobs)
    return _limited(_records.matching(jobs, filters), limit, found.omitted)


def get_task(
    id: str | ObjectRef[Any],
    address: str | None = None,
    timeout: float = 30,
    _explain: bool = False,
) -> TaskState | None:
    """Return the task that has this id or made this object, or None if its record is not kept."""
    id = (id if isinstance(id, str) else id.hex())[:TASK_ID_CHARACTERS]
    return _first(list_tasks(address, [("task_id", "=", id)], _ALL_KEPT, timeout) if id else ())


def get_actor(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> ActorState | None:
    """Return the actor with this id, or None."""
    return _first(_actors(address, timeout, id) if id else ())


def get_node(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> NodeState | None:
    """Return the node with this id, or None."""
    return _first(list_nodes(address, [("node_id", "=", id)], timeout=timeout))


def get_placement_group(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> PlacementGroupState | None:
    """Return the placement group with this id, or None."""
    return _first(list_placement_groups(address, [("placement_group_id", "=", id)], 1, timeout))


def get_job(
    id: str, address: str | None = None, timeout: float = 30, _explain: bool = False
) -> JobState | None:
    """Return the job with this id or submission id, or None."""
    with contextlib.suppress(UnknownSubject):
        request = v1.GetJobRequest(job_id=id)
        found = ClusterReader(address, timeout).ask("GetJob", request, v1.GetJobResponse)
        return JobState(**job_info(found.details))
    return None


def summarize_tasks(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """Count all tasks by function and state, whether or not their records are kept."""
    request = ListTasksRequest(limit=_ALL_KEPT, states=[RecordedState.WAITING])
    found = ClusterReader(address, timeout).ask("ListTasks", request, ListTasksResponse)
    unplaced = _records.WAITING_STATES[TaskNeed.LEASE]
    counts: dict[str, Counter[str]] = {each.name: Counter() for each in found.summary}
    totals: Counter[str] = Counter()
    for each in found.summary:
        by_state = {
            unplaced: each.waiting,
            "RUNNING": each.running,
            "FINISHED": each.finished,
            "FAILED": each.failed + each.cancelled,
        }
        counts[each.name].update(by_state)
        totals[each.kind] += sum(by_state.values())
    # What a task waits for is known only for those that are listed.
    for task in (task for task in found.tasks if task.name in counts):
        counts[task.name][unplaced] -= 1
        counts[task.name][_records.WAITING_STATES[task.waits_for]] += 1
    summary = {
        each.name: {
            "func_or_class_name": each.name,
            "type": _records.TASK_TYPES[each.kind],
            "state_counts": dict(+counts[each.name]),
        }
        for each in found.summary
    }
    return {
        "cluster": {
            "summary": summary,
            "total_tasks": totals[TaskKind.TASK],
            "total_actor_tasks": totals[TaskKind.CALL],
            "total_actor_scheduled": totals[TaskKind.CONSTRUCTOR],
            "summary_by": "func_name",
        }
    }


def summarize_actors(
    address: str | None = None,
    timeout: float = 30,
    raise_on_missing_output: bool = True,
    _explain: bool = False,
) -> dict[str, Any]:
    """Count the actors that are kept, by class and state."""
    actors, counts = _actors(address, timeout), dict[str, Counter[str]]()
    for actor in actors:
        counts.setdefault(actor.class_name, Counter())[actor.state] += 1
    summary = {
        name: {"class_name": name, "state_counts": dict(states)} for name, states in counts.items()
    }
    return {"cluster": {"summary": summary, "total_actors": len(actors), "summary_by": "class"}}


def _actors(address: str | None, timeout_s: float, id: str = "") -> list[ActorState]:
    actors = ClusterReader(address, timeout_s).call(Call(list_actors=id)).status.actors
    return list(map(_records.actor_state, actors))


def _first(records: Iterable[R]) -> R | None:
    return next(iter(records), None)


def _limited(records: list[R], limit: int, unlisted: int = 0) -> list[R]:
    """Return the first records, with a warning to the API's caller if there may be others."""
    if len(records) > limit or unlisted:
        message = "this list may lack some records, which are past its limit or no longer kept"
        warnings.warn(message, stacklevel=3)
    return records[:limit]


def __dir__() -> list[str]:
    return __all__
