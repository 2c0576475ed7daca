"""The records that the state API returns, with the names of Ray's classes and columns."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

__all__ = ["ActorState", "JobState", "NodeState", "PlacementGroupState", "TaskState"]

# Ray's records also have these columns. They read as None, as they do there without `detail`.
_UNKNOWN_COLUMNS = frozenset(
    """call_site end_time_ms fallback_strategy is_debugger_paused label_selector
    num_restarts_due_to_lineage_reconstruction num_restarts_due_to_node_preemption
    placement_group_id profiling_data repr_name required_resources runtime_env_info
    serialized_runtime_env start_time_ms task_log_info topology_assignments topology_strategy
    worker_id""".split()  # noqa: SIM905
)


@dataclass
class _Record:
    """A record whose columns can be read as attributes, or as the keys of a dict."""

    def asdict(self) -> dict[str, Any]:
        """Return the columns as a dict."""
        return dataclasses.asdict(self)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a column, or `default` if there is no such column."""
        return getattr(self, key, default)

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in _UNKNOWN_COLUMNS:
                raise AttributeError(f"{type(self).__name__} has no column {name!r}")


@dataclass
class TaskState(_Record):
    """The last attempt of a task, an actor's call or its constructor."""

    task_id: str
    attempt_number: int
    name: str
    state: str
    job_id: str
    actor_id: str | None
    type: str
    func_or_class_name: str
    parent_task_id: str
    node_id: str | None
    worker_pid: int | None
    error_type: str | None
    error_message: str | None
    language: str
    events: list[dict[str, Any]]
    creation_time_ms: int | None
    start_time_ms: int | None
    end_time_ms: int | None


@dataclass
class ActorState(_Record):
    """An actor, live or dead."""

    actor_id: str
    class_name: str
    state: str
    job_id: str
    name: str
    node_id: str | None
    pid: int
    ray_namespace: str
    is_detached: bool
    num_restarts: int
    death_cause: dict[str, Any] | None


@dataclass
class NodeState(_Record):
    """A node. One that drains is ALIVE."""

    node_id: str
    node_ip: str
    is_head_node: bool
    state: str
    state_message: str | None
    node_name: str
    resources_total: dict[str, float]
    labels: dict[str, str]


@dataclass
class PlacementGroupState(_Record):
    """A placement group."""

    placement_group_id: str
    name: str
    creator_job_id: str
    state: str
    bundles: list[dict[str, Any]]
    is_detached: bool
    stats: dict[str, Any]


@dataclass
class JobState(_Record):
    """A submitted job or a driver, as Ray's Jobs API shows it."""

    type: str
    job_id: str
    submission_id: str | None
    status: str
    entrypoint: str
    message: str
    error_type: str | None
    start_time: int
    end_time: int | None
    metadata: dict[str, str]
    runtime_env: dict[str, Any]
    driver_node_id: str | None
    driver_exit_code: int | None
    driver_info: None
    driver_agent_http_address: None


def __dir__() -> list[str]:
    return __all__
