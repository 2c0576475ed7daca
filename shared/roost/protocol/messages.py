"""The messages that run tasks and actors, grouped by the two parties that they pass between.

None of them gets a Reply. A message's class name is its tag on the wire, so those that are sent for
each task have short names.
"""

from enum import StrEnum

from roost.protocol.records import (
    Constructor,
    Failure,
    JobInfo,
    JobOptions,
    Message,
    NodeRef,
    ObjectId,
    Reason,
    Task,
    Value,
)

# A worker says that it is stalled after this long, and names at most this many of the objects.
STALLED_AFTER_S = 0.3
MAX_AWAITED_IDS = 256

# Between a driver or worker and its home. A process has a reference to each object that it makes.


class Attach(Message):
    """A driver's first message, which asks its raylet to start a job."""

    token: str
    versions: str
    name: str
    namespace: str
    options: JobOptions
    # The rest is passed on to the GCS, in the JobSpec.
    max_resources: dict[str, int] = {}  # noqa: RUF012
    parent_id: str = ""
    parent_try: int = 0
    metadata: dict[str, str] = {}  # noqa: RUF012
    queue: str = ""

    def __repr__(self) -> str:
        """Leave out the token, so that it cannot reach a log."""
        return f"Attach(name={self.name!r})"


class Welcome(Message):
    """Tells a driver or worker its job and its home. The process sends no task before this."""

    job: JobInfo
    home: NodeRef
    # Starts the hex part of every id that this process makes.
    prefix: str
    folder: str
    labels: dict[str, str]
    # Environment variables, for a worker to set.
    variables: dict[str, str]


class Goodbye(Message):
    """The home's last message to a process, which says why the link is closing."""

    detail: str
    wrong_token: bool = False
    # True if the cluster refused one of the arguments of `init`, such as an unknown queue.
    bad_argument: bool = False


class Submit(Message):
    """Submits a task, or a call of an actor's method."""

    task: Task


class CreateActor(Message):
    """Asks the home to create an actor, and to own it."""

    actor: ObjectId
    # A serialised ActorSpec.
    spec: bytes
    constructor: ObjectId
    inputs: tuple[ObjectId, ...]


class Put(Message):
    """Creates an object that has its value already."""

    id: ObjectId
    value: Value


class WatchGroup(Message):
    """Creates an object that takes `value` once the group is placed."""

    id: ObjectId
    group_id: str
    value: Value


class AddRef(Message):
    """Says that the process has a reference to an object that it did not create."""

    id: ObjectId


class RemoveRefs(Message):
    """Says that the process has dropped its last reference to each of these objects."""

    ids: list[ObjectId]


class Watch(Message):
    """Asks for a Ready for each object. With `fetch`, its blob is first copied to this node."""

    ids: list[ObjectId]
    fetch: bool


class Ready(Message):
    """Gives an object's value to a process after Watch, or to a raylet after RequestValue."""

    id: ObjectId
    value: Value


class Cancel(Message):
    """Cancels the task behind an object. Its owner sends Interrupt if the task has been pushed."""

    id: ObjectId
    force: bool
    recursive: bool


class Output(Message):
    """Carries a worker's or a raylet's lines of output through the job's home to its driver."""

    job_id: str
    # Who printed it, such as `train pid=41`.
    source: str
    text: str
    stderr: bool


class DriverOutput(Message):
    """Gives the home a copy of what a driver has printed, for its job's log."""

    # The `data`, `stderr` and `cut_bytes` of each `OutputPiece`.
    pieces: list[tuple[bytes, bool, int]]


class MetricsChanged(Message):
    """Gives the home what the process has recorded in its own metrics since it last said."""

    # The `TableContents` of `roost.metrics.table`, as MessagePack.
    data: bytes


class ShowReason(Message):
    """Asks a job's driver to print why some work waits. Its home drops repeats."""

    job_id: str
    subject: str
    reason: Reason


# Between a host and its worker.


class StartLease(Message):
    """Tells a worker what its lease holds. A pooled worker gets another with each new lease."""

    resources: dict[str, float]
    # By resource: each device's index, or its id where the raylet was limited to some.
    devices: dict[str, list[int | str]]
    group_id: str


class ConstructActor(Message):
    """Tells a worker to run an actor's constructor, and so to become that actor."""

    constructor: Constructor
    name: str
    restarted: bool
    # For an actor that is built from its backup: the new object that replaces each one which its
    # pickles name.
    copies: dict[ObjectId, ObjectId]


class Run(Message):
    """Tells a worker to run a task or a method call, after those that it was sent before."""

    task: Task
    # The inputs that the host had already. The worker gets the others itself.
    values: dict[ObjectId, Value]
    # Unless this is 0, the task runs only if the worker can take this ticket: see `tickets`.
    ticket: int


class LeaseStarted(Message):
    """Tells the host that the worker is up, and has applied a StartLease."""


class ActorConstructed(Message):
    """Tells the host that the actor's constructor has returned."""

    # The name that is printed before each line of the actor's output.
    title: str


class RetireActor(Message):
    """Tells an actor to clean up and exit, as when no handle to it is left."""


class Preempt(Message):
    """Warns a worker that its work must give way, or with False that it may stay after all."""

    is_warned: bool


class Printed(Message):
    """Tells the host which of the worker's pipes had output unread when a task ended."""

    task: ObjectId
    stdout: bool
    stderr: bool


class Finished(Message):
    """Gives the host the results of a task that the worker has run."""

    task: ObjectId
    # If there are fewer values than results, the last is a failure that stands for the rest too.
    values: list[Value]
    duration_s: float
    # The task raised one of the exception types in its `retry_on`.
    retry: bool = False
    # These are for the task's record. First its worker, and the date at which it ended.
    pid: int = 0
    ended_s: float = 0.0
    # If it raised an error that `get` gave it, as in `Cause.failed_ids`.
    failed_ids: tuple[str, ...] = ()
    # The failure of a task that has no results to take it.
    unreturned: Value | None = None


class Blocked(Message):
    """Says that the worker's task has begun or ceased to wait for objects, lending its CPU."""

    blocked: bool


class Stalled(Message):
    """Says that the worker can do nothing until all these are ready. With no ids, it has woken."""

    # A sample, if there are many.
    ids: list[ObjectId]
    task_name: str = ""


class ExitKind(StrEnum):
    """Why a process ends by itself. Its host makes the `Cause`, as workers load no protos."""

    EXIT_ACTOR = "exit_actor"
    SYS_EXIT = "sys_exit"
    GAVE_WAY = "gave_way"
    CONSTRUCTOR_RAISED = "constructor_raised"
    FOLDER_UNUSABLE = "folder_unusable"
    COMMAND_NOT_RUN = "command_not_run"


class Exiting(Message):
    """Says why a worker is exiting by itself, or why a command cannot start."""

    kind: ExitKind
    # A traceback, or the system's error.
    text: str = ""
    # As in `Cause.failed_ids`.
    failed_ids: tuple[str, ...] = ()


class RunCommand(Message):
    """Sent in place of Welcome: the new process becomes a submitted job's command."""

    words: list[str]
    variables: dict[str, str]
    working_dir: str
    # These two are as in StartWorker.
    folders: tuple[str, ...]
    venv: str


# Between a home and a host. `demand` and `grant` together name a place to run: a backlog's id with
# a lease's id, or an actor's id with its incarnation.


class Push(Message):
    """Sends a task from its home to the host of a grant."""

    demand: str
    grant: int
    # The log sequence of the batch that granted the lease. The host may not have applied it yet.
    sequence: int
    task: Task


class Done(Message):
    """Returns a task's results from its host to its home."""

    demand: str
    grant: int
    finished: Finished
    # The task lent out its CPU, which may now be granted twice, so the lease must not be reused.
    lent: bool = False


class TasksReturned(Message):
    """Gives tasks back to their home unstarted, as when they were queued behind a slow one."""

    demand: str
    grant: int
    tasks: list[ObjectId]


class GrantLost(Message):
    """Says that nothing more runs under a grant. Unfinished tasks not in `begun` never began."""

    demand: str
    grant: int
    begun: list[ObjectId]
    detail: str
    # The actor does not restart, though it may have restarts left.
    final: bool = False
    # What the tasks that had begun fail with, if it was not a plain crash.
    failure: Failure | None = None
    # False if the node died or Roost stopped the worker. That is no part of a crash loop.
    crashed: bool = True
    # The serialised Cause that `detail` puts in words, for the tasks' records.
    cause: bytes = b""


class Interrupt(Message):
    """Passes a Cancel on from a task's home to the host that the task was pushed to."""

    demand: str
    grant: int
    cancel: Cancel
