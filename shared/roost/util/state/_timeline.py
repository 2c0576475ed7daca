"""Gives the tasks that are kept as a trace, which Perfetto and Chrome can draw."""

import json
import os
import warnings
from typing import Any

from roost._pickled import public
from roost.sdk.client import runtime
from roost.task_records.rows import RecordedState
from roost.util.state._cluster import ClusterReader
from roost.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse, Task

_TIMEOUT_S = 30.0
_STATES = [state for state in RecordedState if state is not RecordedState.WAITING]


@public("roost")
def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Return an event for each task that has run and is kept, or write them to a file as JSON.

    Each worker is a thread of its node.
    """
    runtime.session()
    request = ListTasksRequest(limit=2**32 - 1, states=_STATES)
    found = ClusterReader(None, _TIMEOUT_S).ask("ListTasks", request, ListTasksResponse)
    if omitted := sum(found.omitted.get(state, 0) for state in _STATES):
        warnings.warn(f"the timeline lacks {omitted:,} tasks, as it has the latest", stacklevel=2)
    begun = sorted((task for task in found.tasks if task.started_s), key=lambda t: t.started_s)
    events = list(map(_event, begun))
    if filename is None:
        return events
    with open(filename, "w", encoding="utf-8") as file:
        json.dump(events, file)
    return None


def _event(task: Task) -> dict[str, Any]:
    return {
        "cat": f"task::{task.name}",
        "name": task.name,
        "pid": f"node:{task.node_id}",
        "tid": f"worker:{task.pid}",
        "ts": task.started_s * 1e6,
        "dur": task.duration_s * 1e6,
        "ph": "X",
        "cname": "terrible" if task.state == RecordedState.FAILED else "generic_work",
        "args": {
            "name": task.name,
            "task_id": task.id,
            "job_id": task.driver_id,
            "actor_id": task.actor_id or None,
            "state": task.state,
            "error": task.error or None,
        },
    }
