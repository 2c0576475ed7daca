"""The runtime context: where the calling code runs."""

from typing import Any

from roost import protocol as p
from roost._pickled import public
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.sdk.api import ids, options
from roost.sdk.api.actor_handles import ActorHandle, handle_from
from roost.sdk.client import runtime
from roost.sdk.runtime_env import environments


@public("roost.runtime_context")
class RuntimeContext:
    """Where the calling code runs."""

    def get_job_id(self) -> str:
        return runtime.session().job.id

    def get_node_id(self) -> str:
        return p.id_of(runtime.session().home)

    def get_node_labels(self) -> dict[str, str]:
        return dict(runtime.session().labels)

    def get_worker_id(self) -> str:
        return runtime.session().prefix

    def get_task_id(self) -> str | None:
        running = runtime.current()
        return p.hex_of(running.task.id) if running else None

    def get_task_name(self) -> str | None:
        running = runtime.current()
        return running.task.name if running else None

    def get_actor_id(self) -> str | None:
        actor = runtime.process.actor
        return p.hex_of(actor.constructor.task.id) if actor else None

    def get_actor_name(self) -> str | None:
        actor = runtime.process.actor
        return actor.name if actor else None

    def get_placement_group_id(self) -> str | None:
        return runtime.process.assigned.group_id or None

    def get_assigned_resources(self) -> dict[str, float]:
        return dict(runtime.process.assigned.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        devices = runtime.process.assigned.devices
        return {name: list(map(str, devices.get(name, []))) for name in sorted(DEVICE_RESOURCES)}

    def is_canceled(self) -> bool:
        """For a method that `cancel` cannot interrupt, so that it may stop by itself."""
        if not runtime.process.is_worker:
            raise RuntimeError("is_canceled is available only inside a task or an actor")
        running = runtime.current()
        return bool(running and running.cancelled)

    @property
    def job_id(self) -> ids.JobID:
        return ids.JobID(self.get_job_id())

    @property
    def node_id(self) -> ids.NodeID:
        return ids.NodeID(self.get_node_id())

    @property
    def task_id(self) -> ids.TaskID | None:
        return ids.TaskID(text) if (text := self.get_task_id()) else None

    @property
    def actor_id(self) -> ids.ActorID | None:
        return ids.ActorID(text) if (text := self.get_actor_id()) else None

    @property
    def gcs_address(self) -> str:
        """An address for `init`: that of this node's raylet, which relays to the GCS."""
        return p.address_of(runtime.session().home)

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return bool(options.captured_by())

    @property
    def namespace(self) -> str:
        return runtime.session().job.namespace

    @property
    def runtime_env(self) -> environments.RuntimeEnv:
        return environments.describe(runtime.process.environment)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return bool(runtime.process.actor and runtime.process.actor.restarted)

    @property
    def current_actor(self) -> ActorHandle[Any]:
        actor = runtime.process.actor
        if actor is None:
            raise RuntimeError("current_actor is available only inside an actor")
        return handle_from(actor.constructor.handle)


@public("roost")
def get_runtime_context() -> RuntimeContext:
    runtime.session()
    return RuntimeContext()
