"""The ids, values and tasks that messages carry, and the base class of all messages.

Records are encoded as arrays, so it is a field's position that counts, and not its name.
"""

import sys
from enum import StrEnum

from msgspec import Struct

from roost._pickled import pickled_as
from roost.core.model.escapes import escaped
from roost.protocol.environments import Environment

# A value above this size is a blob: a file that stays on the node where it was made.
INLINE_BYTES = 100 * 1024
CHUNK_BYTES = 2**20
# The format of an actor's payload and backup. They outlive an upgrade, so the records in them
# (ActorPayload, Constructor, Task, JobInfo, JobOptions, Environment, Value) may only gain fields,
# last and with a default. In format 2, pickles name only paths that never move: see
# `roost._pickled`.
ACTOR_FORMAT = 2
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"

# `<node id>@<address>`: enough to reach a raylet, and to tell it from an earlier one there.
NodeRef = str
# `<owner>/<hex>`, where the owner is a NodeRef. Blobs, tasks and actors are named this way too.
ObjectId = str


def node_ref(node_id: str, address: str) -> NodeRef:
    return f"{node_id}@{address}"


def id_of(node: NodeRef) -> str:
    """Return a node's id."""
    return node.partition("@")[0]


def address_of(node: NodeRef) -> str:
    return node.partition("@")[2]


def owner_of(object_id: ObjectId) -> NodeRef:
    """Return the node that created an object. It owns it too, unless it has handed it over."""
    return object_id.rpartition("/")[0]


def hex_of(object_id: ObjectId) -> str:
    """Return the part of an id that users and the GCS see."""
    return object_id.rpartition("/")[2]


class Record(Struct, array_like=True, gc=False):
    """The base of the structures that messages contain."""


class Message(Struct, array_like=True, gc=False, tag=True):
    """The base of all messages. On the wire, each carries its class's name."""


class Failure(StrEnum):
    """Why an object has an error in place of a value."""

    # The data is a Raised for RAISED, a Reason for IMPOSSIBLE, and text for the others.
    RAISED = "raised"
    IMPOSSIBLE = "impossible"
    WORKER_CRASHED = "worker_crashed"
    NODE_DIED = "node_died"
    ACTOR_DIED = "actor_died"
    ACTOR_INIT_FAILED = "actor_init_failed"
    ACTOR_REFUSED = "actor_refused"
    ACTOR_PREEMPTED = "actor_preempted"
    ACTOR_UNAVAILABLE = "actor_unavailable"
    NAME_TAKEN = "name_taken"
    CANCELLED = "cancelled"
    GROUP_REMOVED = "group_removed"
    REFUSED = "refused"
    OBJECT_LOST = "object_lost"
    NOT_REMADE = "not_remade"
    OWNER_DIED = "owner_died"
    STORE_FULL = "store_full"
    OUT_OF_DISK = "out_of_disk"
    ENVIRONMENT_FAILED = "environment_failed"
    OUT_OF_MEMORY = "out_of_memory"
    FREED = "freed"


class Value(Record):
    """An object's value: small data, the name of a blob, or a failure."""

    data: bytes = b""
    # The objects that it refers to, which live at least as long as it does.
    refs: tuple[ObjectId, ...] = ()
    failure: Failure | None = None
    # For a large value, in place of `data`: its name, and a node that stores it.
    blob: ObjectId = ""
    node: NodeRef = ""
    # With a failure: the actor that could not answer.
    actor_id: str = ""
    # With a failure other than RAISED: the first task that did not run for want of this value.
    needed_by: str = ""
    # With a blob: the size of its file, or 0 if that is not known.
    blob_bytes: int = 0
    # With a blob: it was written to disk, as its node's object memory was full.
    on_disk: bool = False
    # With a failure that a task has passed on from its input: the first object that had it.
    origin: ObjectId = ""


def failed(failure: Failure, detail: str, actor_id: str = "") -> Value:
    """Return the value that stands for an error, with `detail` as its text."""
    return Value(detail.encode(errors="replace"), failure=failure, actor_id=actor_id)


CANCELLED = failed(Failure.CANCELLED, "the task was cancelled")


class Raised(Record):
    """The data of a value whose task raised an exception."""

    function_name: str
    traceback: str
    # The traceback's last line, for a reader that cannot unpickle the cause.
    summary: str
    cause: bytes
    # If this is set, `traceback`, `summary` and `cause` are cut short, and the value of this object
    # has the whole traceback and cause.
    whole: ObjectId = ""


@pickled_as("Reason")
class Reason(Record):
    """Why something waits. `reason` is a name such as BUSY; `fix` is empty if none is needed."""

    reason: str
    outlook: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{escaped(self.reason)}: {detail_and_fix(self)}"


def detail_and_fix(reason: Reason) -> str:
    """Return a reason's words without its code, safe to print."""
    fix = f"\n  Fix: {reason.fix}" if reason.fix else ""
    return escaped(f"{reason.detail}{fix}", keep="\n")


class JobOptions(Record):
    """The payload of a JobSpec. It is logged, so it holds no secret."""

    hostname: str = ""
    sys_path: tuple[str, ...] = ()
    cwd: str = ""
    as_ray: bool = False
    log_to_driver: bool = True
    fail_impossible: bool = False
    # The default priority of the job's tasks, actors and groups.
    priority: int = 0
    # The entry of `sys_path` that has the driver's own modules, if one does.
    script_folder: str = ""
    # Folders on the nodes, which go on each worker's `sys.path` after its environment's own.
    code_search_path: tuple[str, ...] = ()
    # Whether an actor that states no `lifetime` is detached.
    detaches_actors: bool = False
    # With `as_ray`: the version of the driver's wheel of Ray, if it has one.
    ray_version: str = ""
    # Whether the job's tasks, actors and groups are preemptible unless they say otherwise.
    preemptible: bool = False


class JobInfo(Record):
    """What a raylet or worker needs to know of a job."""

    id: str
    namespace: str
    # The raylet that its driver is attached to. Empty for a detached actor's job.
    home: NodeRef
    options: JobOptions


@pickled_as("Returns")
class Returns(StrEnum):
    """What a generator's items become."""

    # Objects that reach the caller as they are yielded.
    STREAMING = "streaming"
    # Objects that reach the owner as they are yielded, and that the task's one result lists.
    DYNAMIC = "dynamic"
    # The task's `num_returns` results.
    COUNTED = "counted"


@pickled_as("Yields")
class Yields(Record):
    """How a generator task's items are delivered."""

    returns: Returns
    # A stream pauses when this many items are unread. 0 leaves that to its owner.
    max_unread: int = 0
    # The option `_labels`, by which Ray Data recognises its tasks when they run again. They are all
    # generators, so no other task carries it.
    labels: dict[str, str] | None = None


class Task(Record):
    """A call of a function, of an actor's method, or of its constructor."""

    # The task's id, which is also that of its first result.
    id: ObjectId
    name: str
    # A serialised TaskClass. A method's call has that of its actor.
    task_class: bytes
    num_returns: int
    # The pickled arguments, with a placeholder for each input. Large ones are passed as the last
    # input instead, and this is then empty.
    arguments: bytes
    # The objects that must have values before the task starts.
    inputs: tuple[ObjectId, ...]
    # The inputs, and every other object that the arguments refer to.
    refs: tuple[ObjectId, ...]
    # The object that has the function or class, and the digest under which workers keep it.
    code: ObjectId = ""
    digest: bytes = b""
    # An actor is named by an object that its handles refer to. The hex part is its id at the GCS.
    actor: ObjectId = ""
    method: str = ""
    # Whether a method's call waits for its caller's earlier ones to have their inputs.
    ordered: bool = True
    # The limit of the method's actor. Here and in `retries`, -1 is unlimited.
    max_restarts: int = 0
    retries: int = 0
    # The pickled exception types that are retried too.
    retry_on: bytes = b""
    # The worker exits once it has run this function that often. 0 is never.
    max_calls: int = 0
    # The task that submitted it, and how deeply that is nested.
    parent: ObjectId = ""
    depth: int = 0
    capture_children: bool = False
    environment: Environment | None = None
    # Set if it is a generator.
    yields: Yields | None = None
    concurrency_group: str = ""

    def result_ids(self) -> list[ObjectId]:
        """Return the ids of the task's results. A stream's items are not among them."""
        if self.num_returns == 1:
            return [self.id]
        return [f"{self.id}{n:08x}" if n else self.id for n in range(self.num_returns)]


class ActorPayload(Record):
    """The payload of an ActorSpec. It is logged, so code, arguments and variables stay out."""

    # The object whose value is the encoded Constructor.
    constructor: ObjectId
    # For a named actor: what `get_actor` returns, pickled.
    handle: bytes
    # The format and the Python version of the process that created the actor.
    format: int = ACTOR_FORMAT
    python: str = PYTHON

    def why_unreadable(self) -> str:
        """Return why this process cannot load the actor's pickles, or "" if it can."""
        if self.format > ACTOR_FORMAT:
            return f"it has format {self.format}, and this Roost reads up to {ACTOR_FORMAT}"
        if self.python != PYTHON:
            return f"it was made on Python {self.python}, and this is {PYTHON}: create it again"
        return ""


class Constructor(Record):
    """All that a host needs in order to start an actor. It is the value of an object."""

    task: Task
    max_concurrency: int
    is_async: bool
    # The actor's own handle, pickled.
    handle: bytes
    # The job that gets the actor's output. A detached actor's own job has no driver to show it.
    creator: JobInfo
    # How many calls of each group may run at once.
    concurrency_groups: dict[str, int] = {}
    # The library of Ray's that its worker may have imported ahead of time, such as "ray.tune".
    library: str = ""

    def rename(self, actor: ObjectId) -> None:
        """Make this the constructor of a replacement, whose id is as long as the original's."""
        self.handle = self.handle.replace(self.task.id.encode(), actor.encode())
        self.task.id = actor

    def limits(self) -> dict[str, int]:
        """Return how many calls may run at once, by group. Calls with no group have the key ""."""
        return {"": self.max_concurrency, **self.concurrency_groups}

    def runs_calls_in_turn(self) -> bool:
        """True if the actor's main thread runs its calls, one after another."""
        return not self.is_async and sum(self.limits().values()) == 1
