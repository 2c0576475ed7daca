"""Messages that get no reply, by the two parties that they pass between."""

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

# Between a driver or worker and its home. Whoever makes an object holds it from then on.


class Attach(Message):
    """A driver's first message."""

    token: str
    versions: str
    name: str
    namespace: str
    options: JobOptions
    # As in JobSpec.
    max_resources: dict[str, int] = {}  # noqa: RUF012
    parent_id: str = ""

    def __repr__(self) -> str:
        """Leaves out the token."""
        return f"Attach(name={self.name!r})"


class Welcome(Message):
    """A raylet's first message."""

    job: JobInfo
    home: NodeRef
    # Starts the hex part of every id that this process makes.
    prefix: str
    folder: str
    labels: dict[str, str]
    # For a worker to set in its environment.
    variables: dict[str, str]


class Goodbye(Message):
    detail: str
    wrong_token: bool = False


class Submit(Message):
    task: Task


class CreateActor(Message):
    actor: ObjectId
    # A serialised ActorSpec.
    spec: bytes
    constructor: ObjectId
    inputs: tuple[ObjectId, ...]


class Put(Message):
    id: ObjectId
    value: Value


class WatchGroup(Message):
    """Make an object that takes this value once the group is placed."""

    id: ObjectId
    group_id: str
    value: Value


class AddRef(Message):
    id: ObjectId


class RemoveRefs(Message):
    ids: list[ObjectId]


class Watch(Message):
    """Send each value when it is ready. With `fetch`, first copy its blob to this node."""

    ids: list[ObjectId]
    fetch: bool


class Ready(Message):
    id: ObjectId
    value: Value


class Cancel(Message):
    """Travels to the object's owner, which sends Interrupt if the task has been pushed."""

    id: ObjectId
    force: bool
    recursive: bool


class Output(Message):
    job_id: str
    # Such as `train pid=41`.
    source: str
    text: str
    stderr: bool


class ShowReason(Message):
    """A reason for a job's driver to print, unless it has been told already."""

    job_id: str
    subject: str
    reason: Reason


# Between a host and its worker.


class StartLease(Message):
    """What the worker's lease holds. A pooled worker gets another with each new lease."""

    resources: dict[str, float]
    # By resource: each device's index, or its id where the raylet was limited to some.
    devices: dict[str, list[int | str]]
    group_id: str


class ConstructActor(Message):
    constructor: Constructor
    name: str
    restarted: bool
    # If it is built from its spare: the object that stands in for each that its pickles name.
    copies: dict[ObjectId, ObjectId]


class Run(Message):
    task: Task
    # The inputs that were at hand. The worker gets the others itself.
    values: dict[ObjectId, Value]
    # Unless 0, the task runs only if the worker can take this ticket.
    ticket: int


class LeaseStarted(Message):
    """Answers Assign."""


class ActorConstructed(Message):
    """Answers Construct, when the actor's constructor has returned."""

    # What the actor's output is put down to.
    title: str


class RetireActor(Message):
    """No handle to the actor is left: it cleans up and exits."""


class Finished(Message):
    task: ObjectId
    # If there are fewer than its results, the last is a failure that stands for the rest too.
    values: list[Value]
    duration_s: float
    # It raised one of its `retry_on`.
    retry: bool = False


class Blocked(Message):
    blocked: bool


class Stalled(Message):
    """The worker can do nothing until all of these are ready. With no ids, it has woken."""

    # A sample, if there are many.
    ids: list[ObjectId]
    task_name: str = ""


class ExitKind(StrEnum):
    """Why a process ends by itself. Its host makes the `Cause`, as workers load no protos."""

    EXIT_ACTOR = "exit_actor"
    SYS_EXIT = "sys_exit"
    CONSTRUCTOR_RAISED = "constructor_raised"
    FOLDER_UNUSABLE = "folder_unusable"
    COMMAND_NOT_RUN = "command_not_run"


class Exiting(Message):
    """The last word of an actor that must not restart, or of a command that cannot start."""

    kind: ExitKind
    # A traceback, or the system's error.
    text: str = ""


class RunCommand(Message):
    """In place of Welcome: become a submitted job's command."""

    words: list[str]
    variables: dict[str, str]
    working_dir: str


# Between a home and a host. A place to run is a demand's id with a grant: a backlog's lease,
# or an actor's incarnation.


class Push(Message):
    demand: str
    grant: int
    # Of the batch that granted the lease, which the host may not have applied yet.
    sequence: int
    task: Task


class Done(Message):
    demand: str
    grant: int
    finished: Finished
    # The task lent out its CPU, which may now be granted twice, so the lease must not be reused.
    lent: bool = False


class TasksReturned(Message):
    """These tasks were queued behind a slow one, and will not run here."""

    demand: str
    grant: int
    tasks: list[ObjectId]


class GrantLost(Message):
    """Nothing more runs under this grant. Unfinished tasks that are not listed never began."""

    demand: str
    grant: int
    begun: list[ObjectId]
    detail: str
    # The actor does not restart, though it may have restarts left.
    final: bool = False
    # What the tasks that had begun fail with, if it was not a plain crash.
    failure: Failure | None = None


class Interrupt(Message):
    demand: str
    grant: int
    cancel: Cancel


# Between an object's owner and other raylets.


class Borrow(Message):
    id: ObjectId


class Unborrow(Message):
    id: ObjectId


class RequestValue(Message):
    """The owner answers with Ready."""

    id: ObjectId


class Pinned(Message):
    """Follows a message that carries references, which its sender holds until Unpin."""

    number: int
    refs: tuple[ObjectId, ...]


class Unpin(Message):
    number: int


class BlobCopied(Message):
    blob: ObjectId


class MakePrimaryCopy(Message):
    """This copy is now the one that keeps its node."""

    blob: ObjectId


class DropCopy(Message):
    blob: ObjectId
