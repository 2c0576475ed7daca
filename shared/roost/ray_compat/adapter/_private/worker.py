"""`global_worker`, through which the libraries learn about the process that they run in."""

from collections.abc import Callable
from functools import partial
from typing import Any

from roost.exceptions import RaySystemError
from roost.ray_compat.adapter import SCRIPT_MODE, WORKER_MODE
from roost.ray_compat.adapter._private.node import Node
from roost.ray_compat.adapter._private.serialization import SerializationContext
from roost.ray_compat.refusals import StandIn
from roost.sdk.api.ids import ActorID
from roost.sdk.api.object_store import call_when_freed
from roost.sdk.api.runtime_context import get_runtime_context
from roost.sdk.client.auto_init import after_init as _post_init_hooks
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.runtime import process

__all__ = [
    "RESTORE_WORKER_MODE",
    "SCRIPT_MODE",
    "SPILL_WORKER_MODE",
    "WORKER_MODE",
    "_global_node",  # noqa: F822
    "_mode",
    "_post_init_hooks",
    "get_dashboard_url",
    "global_worker",
]

# Roost has no such workers.
SPILL_WORKER_MODE, RESTORE_WORKER_MODE = 2, 3


class CoreWorker(StandIn):
    """Stands for the native half of Ray's worker."""

    ray_path = "ray._private.worker.global_worker.core_worker"

    def get_actor_id(self) -> ActorID:
        return global_worker.actor_id

    def add_object_out_of_scope_callback(
        self, ref: ObjectRef[Any], callback: Callable[[bytes], object]
    ) -> bool:
        """Have `callback` called with an object's id once it is freed, and return True."""
        call_when_freed(ref, partial(callback, ref.binary()))
        return True

    def get_local_memory_store_bytes_used(self) -> int:
        return process.session.small_values_bytes() if process.session else 0

    def get_disable_job_level_lineage_reconstruction(self) -> bool:
        """Return False, as no job can stop Roost from making lost results again."""
        return False


class Worker(StandIn):
    """Stands for Ray's worker, which a driver has too."""

    ray_path = "ray._private.worker.global_worker"
    core_worker = CoreWorker()

    @property
    def connected(self) -> bool:
        return process.session is not None and not process.session.is_inherited

    @property
    def mode(self) -> int | None:
        if not self.connected:
            return None
        return WORKER_MODE if process.is_worker else SCRIPT_MODE

    @property
    def node(self) -> Node | None:
        return Node() if self.connected else None

    @property
    def actor_id(self) -> ActorID:
        """This actor's id, which is nil outside an actor."""
        found = get_runtime_context().actor_id if process.actor else None
        return found or ActorID.nil()  # type: ignore[attr-defined]

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return get_runtime_context().should_capture_child_tasks_in_placement_group

    def get_serialization_context(self) -> SerializationContext:
        return SerializationContext()


global_worker = Worker()


def get_dashboard_url() -> str | None:
    """Return the `dashboard_url` of what `init` returns, which is None without a dashboard."""
    from roost.sdk.driver.lifecycle import context_of

    if not (global_worker.connected and process.session):
        raise RaySystemError("there is no cluster to ask for its dashboard: call init() first")
    return context_of(process.session.home).dashboard_url


def _mode() -> int | None:
    return global_worker.mode


def __getattr__(name: str) -> Node | None:
    if name != "_global_node":
        raise AttributeError(name)
    return global_worker.node
