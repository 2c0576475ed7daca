"""The runtime context, which tells code the job, node, task and actor that it runs in.

It reads this process's state, and asks the raylet only for the session's name.
"""

from typing import TYPE_CHECKING, Any

from roost import protocol as p
from roost._pickled import public
from roost._unsupported import refuse_member
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.sdk.api import ids, scheduling
from roost.sdk.api.actor_handles import ActorHandle, handle_from
from roost.sdk.client import runtime
from roost.sdk.cluster_state import session_folder
from roost.sdk.runtime_env import environments
from roost.sdk.runtime_env.validation import RuntimeEnv


class GiveWay(SystemExit):
    """Raised by `give_way`, so that the caller's `finally` blocks run before its worker ends."""


@public("roost.runtime_context")
class RuntimeContext:
    """Tells the calling code where it runs. `get_runtime_context` returns one."""

    if not TYPE_CHECKING:
        __getattr__ = refuse_member

    def get_job_id(self) -> str:
        """Return the id of this process's job."""
        return runtime.session().job.id

    def get_node_id(self) -> str:
        """Return the id of the node that this process is attached to."""
        return p.id_of(runtime.session().home)

    def get_node_labels(self) -> dict[str, str]:
        """Return the labels of the node that this process is attached to."""
        return dict(runtime.session().labels)

    def get_worker_id(self) -> str:
        """Return an id of this worker or driver."""
        return runtime.session().prefix

    def get_task_id(self) -> str | None:
        """Return the id of the running task or actor's call, or None outside one."""
        running = runtime.current()
        return p.hex_of(running.task.id) if running else None

    def get_task_name(self) -> str | None:
        """Return the name of the running task or actor's call, or None outside one."""
        running = runtime.current()
        return running.task.name if running else None

    def get_task_function_name(self) -> str | None:
        """Return what runs, as `module.function` or `module.Class.method`, or None outside a task.

        Logging filters call this at any time, so until the code is loaded it gives the task's name.
        """
        running, actor = runtime.current(), runtime.process.actor
        if running is None:
            return None
        code = runtime.process.code.get((actor.constructor if actor else running).task.digest)
        if (name := getattr(code, "__name__", None)) is None:
            return running.task.name
        method = f".{running.task.method or '__init__'}" if actor else ""
        return f"{code.__module__}.{name}{method}"

    def get_session_name(self) -> str:
        """Return a name for the cluster, which is the same in all of its processes."""
        return session_folder.session_name()

    def get_temp_dir(self) -> str:
        """Return a private folder on this node, which is removed when its raylet ends.

        A remote driver gets one that ends with its process.
        """
        return session_folder.temp_dir()

    def get_actor_id(self) -> str | None:
        """Return the id of this actor, or None outside an actor."""
        actor = runtime.process.actor
        return p.hex_of(actor.constructor.task.id) if actor else None

    def get_actor_name(self) -> str | None:
        """Return this actor's name, which is "" if it has none, or None outside an actor."""
        actor = runtime.process.actor
        return actor.name if actor else None

    def get_placement_group_id(self) -> str | None:
        """Return the id of the group that this task or actor runs in, or None."""
        return runtime.process.assigned.group_id or None

    def get_assigned_resources(self) -> dict[str, float]:
        """Return the amount of each resource that this task or actor was given."""
        return dict(runtime.process.assigned.resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        """Return the ids of the devices that this task or actor was given, by resource."""
        devices = runtime.process.assigned.devices
        return {name: list(map(str, devices.get(name, []))) for name in sorted(DEVICE_RESOURCES)}

    def is_canceled(self) -> bool:
        """True if the running call has been cancelled.

        A method that `cancel` cannot interrupt can check this, and stop by itself.
        """
        if not runtime.process.is_worker:
            raise RuntimeError("is_canceled is available only inside a task or an actor")
        running = runtime.current()
        return bool(running and running.cancelled)

    def is_preempted(self) -> bool:
        """True while this task or actor is warned that Roost will stop it, and start it again."""
        return runtime.process.is_preempted

    def give_way(self) -> None:
        """Stop this task or actor now if `is_preempted`, and otherwise do nothing.

        Its resources are free at once. The task, or each running call, starts again later.
        """
        if runtime.process.is_preempted:
            raise GiveWay

    @property
    def job_id(self) -> ids.JobID:
        """The job's id, as an object."""
        return ids.JobID(self.get_job_id())

    @property
    def node_id(self) -> ids.NodeID:
        """The node's id, as an object."""
        return ids.NodeID(self.get_node_id())

    @property
    def task_id(self) -> ids.TaskID | None:
        """The running task's id as an object, or None outside a task."""
        return ids.TaskID(text) if (text := self.get_task_id()) else None

    @property
    def actor_id(self) -> ids.ActorID | None:
        """This actor's id as an object, or None outside an actor."""
        return ids.ActorID(text) if (text := self.get_actor_id()) else None

    @property
    def gcs_address(self) -> str:
        """An address for `init`: that of this node's raylet, which relays to the GCS."""
        return p.address_of(runtime.session().home)

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        """True if the work that this code submits runs in its own placement group by default."""
        return bool(scheduling.capturing_group_id())

    @property
    def namespace(self) -> str:
        """The namespace in which this job names actors and groups."""
        return runtime.session().job.namespace

    @property
    def runtime_env(self) -> RuntimeEnv:
        """The runtime environment of this process, in a form that can be given again."""
        return environments.describe(runtime.process.environment)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """True in an actor that has been restarted."""
        return bool(runtime.process.actor and runtime.process.actor.restarted)

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """A handle to this actor. Raises RuntimeError outside an actor."""
        actor = runtime.process.actor
        if actor is None:
            raise RuntimeError("current_actor is available only inside an actor")
        return handle_from(actor.constructor.handle)


@public("roost")
def get_runtime_context() -> RuntimeContext:
    """Return the context of the calling code: its job, node, task, actor and resources."""
    runtime.session()
    return RuntimeContext()
