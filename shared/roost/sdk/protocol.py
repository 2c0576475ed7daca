"""What drivers, workers and raylets say to each other. docs/data-plane.md shows the exchanges.

Users' code and values are opaque bytes here, so a raylet never unpickles.
"""

from enum import StrEnum

from msgspec import Struct

# A value above this size is a blob: a file that stays on the node where it was made.
INLINE_BYTES = 100 * 1024
CHUNK_BYTES = 2**20

# `<node id>@<address>`: enough to reach a raylet, and to tell it from an earlier one there.
NodeRef = str
# `<owner>/<hex>`, where the owner is a NodeRef. Blobs, tasks and actors are named this way too.
ObjectId = str


def node_ref(node_id: str, address: str) -> NodeRef:
    return f"{node_id}@{address}"


def id_of(node: NodeRef) -> str:
    return node.partition("@")[0]


def address_of(node: NodeRef) -> str:
    return node.partition("@")[2]


def owner_of(object_id: ObjectId) -> NodeRef:
    return object_id.rpartition("/")[0]


def hex_of(object_id: ObjectId) -> str:
    return object_id.rpartition("/")[2]


class Record(Struct, array_like=True, gc=False):
    """A part of a message."""


class Message(Struct, array_like=True, gc=False, tag=True):
    """On the wire it carries its class's name."""


class Failure(StrEnum):
    """Why an object has an error in place of a value."""

    # The data is pickled for RAISED, a Reason for IMPOSSIBLE, and text for the others.
    RAISED = "raised"
    IMPOSSIBLE = "impossible"
    WORKER_CRASHED = "worker_crashed"
    ACTOR_DIED = "actor_died"
    ACTOR_UNAVAILABLE = "actor_unavailable"
    NAME_TAKEN = "name_taken"
    CANCELLED = "cancelled"
    GROUP_REMOVED = "group_removed"
    REFUSED = "refused"
    OBJECT_LOST = "object_lost"
    OWNER_DIED = "owner_died"
    STORE_FULL = "store_full"


class Value(Record):
    data: bytes = b""
    # The objects that it refers to, which live at least as long as it does.
    refs: tuple[ObjectId, ...] = ()
    failure: Failure | None = None
    # For a large value, in place of `data`: its name, and a node that stores it.
    blob: ObjectId = ""
    node: NodeRef = ""


def failed(failure: Failure, detail: str) -> Value:
    return Value(detail.encode(errors="replace"), failure=failure)


class Reason(Record):
    """Why something waits. `reason` is a name such as BUSY; `fix` is empty if none is needed."""

    reason: str
    outlook: str
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" + (f"\n  Fix: {self.fix}" if self.fix else "")


class Environment(Record):
    """A runtime environment, with what it inherits merged in."""

    env_vars: dict[str, str] = {}


class JobOptions(Record):
    """The payload of a JobSpec. It is logged, so it holds no secret."""

    hostname: str = ""
    sys_path: tuple[str, ...] = ()
    cwd: str = ""
    as_ray: bool = False
    log_to_driver: bool = True
    fail_impossible: bool = False


class Job(Record):
    id: str
    namespace: str
    # Where its driver is attached. Empty for a detached actor's job.
    home: NodeRef
    options: JobOptions


class Task(Record):
    """A call of a function, of an actor's method, or of its constructor."""

    # Also the id of its first result.
    id: ObjectId
    name: str
    # A serialised TaskClass. For a method, its actor's.
    task_class: bytes
    num_returns: int
    # Pickled, with a placeholder for each input. Empty when they are large, and the last input.
    arguments: bytes
    # It starts only once these have values.
    inputs: tuple[ObjectId, ...]
    # The inputs, and every other object that the arguments refer to.
    refs: tuple[ObjectId, ...]
    # The object that holds the function or class, and the digest under which workers keep it.
    code: ObjectId = ""
    digest: bytes = b""
    # An actor is named by an object that its handles refer to. The hex part is its id at the GCS.
    actor: ObjectId = ""
    method: str = ""
    # Whether a method's call waits for its caller's earlier ones to have their inputs.
    ordered: bool = True
    # Its actor's. Here and in `retries`, -1 is unlimited.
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

    def result_ids(self) -> list[ObjectId]:
        if self.num_returns == 1:
            return [self.id]
        return [f"{self.id}{n:08x}" if n else self.id for n in range(self.num_returns)]


class ActorPayload(Record):
    """The payload of an ActorSpec. It is logged, so code, arguments and variables stay out."""

    # The object whose value is the encoded Constructor.
    constructor: ObjectId
    # For a named actor: what `get_actor` returns, pickled.
    handle: bytes


class Constructor(Record):
    task: Task
    max_concurrency: int
    is_async: bool
    # The actor's own handle, pickled.
    handle: bytes
    # Gets the actor's output. A detached actor's own job has no driver to show it.
    creator: Job


# Questions: from a driver or worker to its home, or from one raylet to another.


class Ping(Message):
    """Its reply shows that every earlier message was handled."""


class CallGcs(Message):
    """Takes a serialised Call, and replies with its Answer as `data`."""

    call: bytes


class KillActor(Message):
    actor: ObjectId
    restart: bool


class ForceCancel(Message):
    """Cancel, with force. It is a question, as the owner refuses it for a method's call."""

    id: ObjectId
    recursive: bool


class WhyObject(Message):
    id: ObjectId


class WhyActor(Message):
    actor: ObjectId


class WhyGroup(Message):
    id: str


class WhyPushed(Message):
    """To a host: has this task begun?"""

    demand: str
    grant: int
    task: ObjectId


class FindVerdict(Message):
    """To a job's home: did it withdraw one of these demands as impossible, and why?"""

    demands: tuple[str, ...]


class FindCopies(Message):
    blob: ObjectId


Question = (
    Ping
    | CallGcs
    | KillActor
    | ForceCancel
    | WhyObject
    | WhyActor
    | WhyGroup
    | WhyPushed
    | FindVerdict
    | FindCopies
)


class Answer(Record):
    data: bytes = b""
    reason: Reason | None = None
    nodes: tuple[NodeRef, ...] = ()
    # Why the question was refused, if it was.
    refusal: str = ""


class Ask(Message):
    number: int
    question: Question


class Reply(Message):
    number: int
    answer: Answer


# Between a driver or worker and its home. Whoever makes an object holds it from then on.


class Attach(Message):
    """A driver's first message."""

    token: str
    versions: str
    name: str
    namespace: str
    options: JobOptions


class Welcome(Message):
    """A raylet's first message."""

    job: Job
    home: NodeRef
    # Starts the hex part of every id that this process makes.
    prefix: str
    folder: str
    labels: dict[str, str]
    # For a worker to set in its environment.
    variables: dict[str, str] = {}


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


class Hold(Message):
    id: ObjectId


class Release(Message):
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


class Tell(Message):
    """A reason for a job's driver to print, unless it has been told already."""

    job_id: str
    subject: str
    reason: Reason


# Between a host and its worker.


class Assign(Message):
    """What the worker's lease holds. A pooled worker gets another with each new lease."""

    resources: dict[str, float]
    # By resource: each device's index, or its id where the raylet was limited to some.
    devices: dict[str, list[int | str]]
    group_id: str


class Construct(Message):
    constructor: Constructor
    name: str
    restarted: bool


class Run(Message):
    task: Task
    # The inputs that were at hand. The worker gets the others itself.
    values: dict[ObjectId, Value]
    # Unless 0, the task runs only if the worker can take this ticket.
    ticket: int


class Started(Message):
    """Answers Assign."""


class Constructed(Message):
    """Answers Construct, when the actor's constructor has returned."""

    # What the actor's output is put down to.
    title: str


class Retire(Message):
    """No handle to the actor is left: it cleans up and exits."""


class Finished(Message):
    task: ObjectId
    values: list[Value]
    duration_s: float
    # It raised one of its `retry_on`.
    retry: bool = False


class Blocked(Message):
    blocked: bool


class Exiting(Message):
    """The last word of an actor that must not restart, or of a command that cannot start."""

    detail: str


class Command(Message):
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


class Returned(Message):
    """These tasks were queued behind a slow one, and will not run here."""

    demand: str
    grant: int
    tasks: list[ObjectId]


class Lost(Message):
    """Nothing more runs under this grant. Unfinished tasks that are not listed never began."""

    demand: str
    grant: int
    begun: list[ObjectId]
    detail: str
    # The actor does not restart, though it may have restarts left.
    final: bool = False


class Interrupt(Message):
    demand: str
    grant: int
    cancel: Cancel


# Between an object's owner and other raylets.


class Borrow(Message):
    id: ObjectId


class Unborrow(Message):
    id: ObjectId


class Want(Message):
    """The owner answers with Ready."""

    id: ObjectId


class Pinned(Message):
    """Follows a message that carries references, which its sender holds until Unpin."""

    number: int
    refs: tuple[ObjectId, ...]


class Unpin(Message):
    number: int


class Copied(Message):
    blob: ObjectId


class KeepCopy(Message):
    """This copy is now the one that keeps its node."""

    blob: ObjectId


class DropCopy(Message):
    blob: ObjectId
