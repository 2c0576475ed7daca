"""Reads the cluster's tasks, actors, nodes, jobs, groups and logs, as `ray.util.state` does."""

from roost.util.state.api import (
    get_actor,
    get_job,
    get_log,
    get_node,
    get_placement_group,
    get_task,
    list_actors,
    list_jobs,
    list_logs,
    list_nodes,
    list_placement_groups,
    list_tasks,
    summarize_actors,
    summarize_tasks,
)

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

TYPE_CHECKING = False
if not TYPE_CHECKING:

    def __getattr__(name):
        from roost._unsupported import refusal

        raise AttributeError(refusal(f"ray.util.state.{name}"))

    def __dir__():
        return [*__all__, "api", "common", "exception"]


del TYPE_CHECKING
