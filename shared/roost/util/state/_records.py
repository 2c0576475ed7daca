"""Turns the messages of Roost's API into the records of Ray's state API, and filters those."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from roost.core.model import states
from roost.core.state.failures import FailureCode
from roost.sdk.api import node_pins
from roost.sdk.api.cluster import node_row
from roost.sdk.api.placement_groups import group_row
from roost.sdk.cluster_state.actors import ray_state_of
from roost.task_records.rows import RecordedState, TaskKind, TaskNeed
from roost.util.state.common import ActorState, NodeState, PlacementGroupState, TaskState
from roost.util.state.exception import RayStateApiException
from roost.v1.status_pb2 import Actor, Group, Node
from roost.v1.tasks_pb2 import Task

R = TypeVar("R")
Filters = Sequence[tuple[str, str, Any]]

TASK_TYPES: dict[str, str] = {
    TaskKind.TASK: "NORMAL_TASK",
    TaskKind.CALL: "ACTOR_TASK",
    TaskKind.CONSTRUCTOR: "ACTOR_CREATION_TASK",
}
WAITING_STATES: dict[str, str] = {
    TaskNeed.INPUT: "PENDING_ARGS_AVAIL",
    TaskNeed.LEASE: "PENDING_NODE_ASSIGNMENT",
    TaskNeed.WORKER: "SUBMITTED_TO_WORKER",
}
_ERROR_TYPES: dict[str, str] = {
    FailureCode.EXCEPTION: "TASK_EXECUTION_EXCEPTION",
    FailureCode.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    FailureCode.NODE_LOST: "NODE_DIED",
    FailureCode.ENVIRONMENT_FAILED: "RUNTIME_ENV_SETUP_FAILED",
    FailureCode.INPUT_FAILED: "DEPENDENCY_RESOLUTION_FAILED",
    FailureCode.OBJECT_LOST: "OBJECT_LOST",
    FailureCode.REFUSED: "TASK_UNSCHEDULABLE_ERROR",
    FailureCode.RECORD_LOST: "OWNER_DIED",
}


def task_state(task: Task) -> TaskState:
    """Return a task as Ray shows it, where a cancelled one has failed."""
    state, error_type = WAITING_STATES.get(task.waits_for, task.state), None
    if task.state == RecordedState.CANCELLED:
        state, error_type = RecordedState.FAILED.value, "TASK_CANCELLED"
    elif task.state == RecordedState.FAILED:
        error_type = _ERROR_TYPES.get(task.cause, "ACTOR_DIED" if task.actor_id else "WORKER_DIED")
    times = task.submitted_s, task.started_s, task.ended_s
    created_ms, started_ms, ended_ms = (round(1000 * time_s) or None for time_s in times)
    steps = ("PENDING_ARGS_AVAIL", created_ms), ("RUNNING", started_ms), (state, ended_ms)
    is_in_traceback = task.error in task.traceback
    return TaskState(
        task_id=task.id,
        attempt_number=max(task.attempts - (task.state != RecordedState.WAITING), 0),
        name=task.name,
        state=state,
        job_id=task.driver_id,
        actor_id=task.actor_id or None,
        type=TASK_TYPES[task.kind],
        func_or_class_name=task.name,
        parent_task_id=task.parent_id,
        node_id=task.node_id or None,
        worker_pid=task.pid or None,
        error_type=error_type,
        error_message=(
            task.traceback if is_in_traceback else f"{task.error}\n{task.traceback}".strip()
        )
        or None,
        language="PYTHON",
        events=[{"state": name, "created_ms": ms} for name, ms in steps if ms],
        creation_time_ms=created_ms,
        start_time_ms=started_ms,
        end_time_ms=ended_ms,
    )


def actor_state(actor: Actor) -> ActorState:
    death = {"actor_died_error_context": {"error_message": actor.detail, "actor_id": actor.id}}
    return ActorState(
        actor_id=actor.id,
        class_name=actor.class_name,
        state=ray_state_of(actor).name,
        job_id=actor.job_id,
        name=actor.name,
        node_id=actor.node_id or None,
        pid=actor.pid,
        ray_namespace=actor.namespace,
        is_detached=actor.job_id == actor.id,
        num_restarts=actor.restarts,
        death_cause=death if actor.state == states.ActorState.DEAD else None,
    )


def node_state(node: Node) -> NodeState:
    row = node_row(node)
    return NodeState(
        node_id=node.id,
        node_ip=node_pins.host_and_port(node.address)[0],
        is_head_node=node.head,
        state="ALIVE" if row["Alive"] else "DEAD",
        state_message=node.detail or None,
        node_name=row["NodeName"],
        resources_total=row["Resources"],
        labels=row["Labels"],
    )


def group_state(group: Group) -> PlacementGroupState:
    return PlacementGroupState(
        placement_group_id=group.id,
        name=group.name,
        creator_job_id=group.job_id,
        state=group.state,
        bundles=[
            {
                "bundle_id": {"placement_group_id": group.id, "bundle_index": index},
                "unit_resources": dict(bundle.resources),
                "node_id": bundle.node_id,
            }
            for index, bundle in enumerate(group.bundles)
        ],
        is_detached=not group.job_id,
        stats=group_row(group)["stats"],
    )


def checked(kind: Any, filters: Filters | None, limit: int) -> Filters:
    """Return the filters, if each names a column of this kind of record and the limit is valid."""
    if limit <= 0:
        raise ValueError(f"limit must be above 0, not {limit!r}")
    columns = [field.name for field in dataclasses.fields(kind)]
    for each in filters or ():
        if not isinstance(each, tuple | list) or len(each) != 3 or each[1] not in ("=", "!="):
            raise ValueError(f"a filter is (column, '=' or '!=', value), not {each!r}")
        if str(each[0]).lower() not in columns:
            raise RayStateApiException(f"cannot filter by {each[0]!r}, only {', '.join(columns)}")
    return [(column.lower(), predicate, value) for column, predicate, value in filters or ()]


def matching(records: Iterable[R], filters: Filters) -> list[R]:
    """Return the records that pass every filter. As in Ray, values are compared as text, in any
    case.
    """
    wanted = [
        (column, predicate == "=", str(value).lower()) for column, predicate, value in filters
    ]
    return [
        record
        for record in records
        if all((str(getattr(record, key)).lower() == text) == same for key, same, text in wanted)
    ]
