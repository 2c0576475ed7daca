"""Put a `Cause` in words, for a user to read.

Views, history, reasons and raylets call this where a cause leaves Roost. Nothing may decide
anything by these words: branch on the cause's code.
"""

from roost.core.model.phrases import duration, listed
from roost.core.model.shapes import Shape
from roost.internal.causes_pb2 import Cause, CauseSubject

# Templates for `str.format`: `c` is the cause, and `_fields` gives the other names. The cause
# behind it and then its free text follow after colons, unless the template places {behind} itself.
TEMPLATES: dict[Cause.Code.ValueType, str] = {
    Cause.UNRECOGNISED: "",
    Cause.PROVIDER_SAYS: "",
    Cause.RAY_SAYS: "",
    # Jobs.
    Cause.CANCELLED: "it was cancelled",
    Cause.DRIVER_LEFT: "its driver left",
    Cause.DRIVER_DISCONNECTED: "its driver's connection was lost for {duration}",
    Cause.DRIVER_RAISED: "its driver raised an exception",
    Cause.DRIVER_DIED: "its driver was killed, crashed or called os._exit()",
    Cause.JOB_ENDED: "its job ended",
    Cause.COMMAND_ENDED: "its command {behind}",
    Cause.PROCESS_NOT_STARTED: "its process could not start",
    Cause.FOLDER_UNUSABLE: "its folder cannot be used",
    Cause.COMMAND_NOT_RUN: "",
    Cause.TRY_LOST: "its job's try was lost, as {behind}",
    Cause.RETRIES_USED_UP: "its retries are used up after {c.count:,} tries",
    # Actors.
    Cause.KILL_REQUESTED: "it was killed",
    Cause.KILLED: "it was killed by kill()",
    Cause.KILLED_TO_RESTART: "it was killed by kill(no_restart=False)",
    Cause.NO_HANDLE_LEFT: "no handle to it was left",
    Cause.CALLED_EXIT_ACTOR: "it called exit_actor()",
    Cause.CALLED_SYS_EXIT: "it called sys.exit()",
    Cause.CAN_NEVER_RUN: "it can never run: {c.reason_code}",
    Cause.OWNER_LOST: "its owner was lost, as {behind}",
    Cause.CONSTRUCTOR_RAISED: "",
    Cause.CONSTRUCTOR_LOST: "its class and arguments are lost",
    Cause.CONSTRUCTOR_INPUT_LOST: "an argument of its constructor has to be made again first",
    Cause.ACTOR_UNREADABLE: "",
    Cause.UNHEALTHY: "Serve killed it",
    # Workers, and how a process ended.
    Cause.WORKER_ENDED: "its worker (pid {c.pid} on node {c.node_id}) {behind}",
    Cause.WORKER_NOT_STARTED: "its worker could not start",
    Cause.ENVIRONMENT_FAILED: "its runtime environment could not be set up",
    Cause.ENVIRONMENT_FAILED_ON_NODE: (
        "its runtime environment could not be set up on node {c.node_id}"
    ),
    Cause.EXITED: "exited with code {c.exit_code}",
    Cause.SIGNALLED: "was killed by {signal}",
    Cause.SIGNALLED_BY_OTHER: (
        "was killed by {signal}, which Roost did not send: a likely cause is lack of memory"
    ),
    Cause.KILLED_BY_KERNEL: "was killed by the kernel for lack of memory",
    Cause.KILLED_FOR_MEMORY: (
        "was killed for lack of memory: it held {c.memory.worker_mib:,} MiB, and its node used "
        "{c.memory.used_mib:,} of {c.memory.limit_mib:,} MiB, which is over "
        "{c.memory.variable}={c.memory.threshold:g}. Use less, or ask for `memory` so that less "
        "runs at once"
    ),
    # Leases and holds.
    Cause.TASKS_DONE: "its tasks are done",
    Cause.HOME_GAVE_UP: "its home gave it up",
    Cause.PROCESS_GONE: "its process is gone",
    Cause.LEASE_ENDED: "its lease ended",
    Cause.NODE_DRAINING: "its node is draining",
    Cause.HELD_FOR_OTHER: "its place is held for {subject}",
    Cause.WANTED_BY_OTHER: "{subject} waits for it",
    Cause.OVER_QUEUE_LIMIT: "its queue holds more than its limit",
    Cause.OTHER_MORE_URGENT: "{subject} is more urgent",
    Cause.HOLD_LAPSED: "nothing ended there for {duration}",
    Cause.REASON_CHANGED: "its reason is now {c.reason_code}",
    # Groups.
    Cause.REMOVED: "it was removed",
    Cause.GROUP_REMOVED: "{subject} was removed",
    Cause.GROUP_YIELDED: "{subject} let go of its bundles, as {behind}",
    Cause.BLOCKED_EACH_OTHER: "it and {subject} blocked each other",
    # Preemption.
    Cause.GAVE_WAY: "it gave way, as {behind}",
    Cause.FOR_GUARANTEE: "{subject} needs the guarantee of queue {c.queue}",
    Cause.FOR_PRIORITY: "{subject} has a higher priority in queue {c.queue}",
    # Refused work.
    Cause.OVER_JOB_CAP: (
        "JOB_LIMIT: it needs {c.job_cap.needed} of {c.job_cap.resource}, and the max_resources of "
        "its job allow {c.job_cap.allowed}"
    ),
    Cause.JOB_ALREADY_ENDED: "job {c.job_id} has ended",
    Cause.JOB_UNKNOWN: "there is no job {c.job_id}",
    Cause.INVALID: "",
    Cause.PINNED: "it is pinned, and {behind}",
    Cause.NODE_UNKNOWN: "node {c.node_id} is not in the cluster",
    Cause.NODE_TOO_SMALL: "its node can never hold it",
    Cause.SEVERAL: "{parts}",
    # Nodes.
    Cause.NODE_GONE: "{subject} is gone",
    Cause.NODE_LEAVING: "{subject} is leaving",
    Cause.NODE_LOST: "{subject} was lost, as {behind}",
    Cause.GOES_WITH_NODE: "it goes with {subject}",
    Cause.NODE_IN_USE: "{subject} is in use",
    Cause.IDLE: "it was idle",
    Cause.DRAIN_REQUESTED: "it was drained on request",
    Cause.PREEMPTED: "{node_or_it} was preempted",
    Cause.DRAIN_DEADLINE_PASSED: "{node_or_it} was drained, and the deadline passed",
    Cause.STOPPED: "{node_or_it} was stopped",
    Cause.NAMED_BY_WORK: "waiting work names it",
    Cause.ALLOWED_BY_FILE: "the cluster file allows it",
    Cause.TYPE_REMOVED: "node type {c.node_type} was removed",
    Cause.TYPE_SUSPENDED: "node type {c.node_type} is suspended",
    Cause.TYPE_CHANGED: "node type {c.node_type} has changed",
    Cause.MAX_WORKERS_LOWERED: "max_workers was lowered",
    Cause.MAKES_ROOM_FOR_GUARANTEE: (
        "its place under max_workers is needed for {subject}, whose queue is below its guarantee"
    ),
    Cause.GUARANTEE_NOT_WAITING: "no guarantee waits for its place any longer",
    Cause.TASKS_TOO_LONG: "the tasks in the way of a guarantee did not end in time",
    Cause.CONSOLIDATED: "its work costs less on other nodes",
    Cause.NODE_EMPTIED: "{subject} is being emptied to save money",
    Cause.WORK_NEEDS_NODE: "{subject} waits, and could run there",
    Cause.NO_ROOM_ELSEWHERE: "{subject} no longer fits elsewhere",
    Cause.WORK_MAY_NOT_MOVE: "{subject} may not be moved",
    Cause.MOVE_TIMED_OUT: "its work had not left after {duration}",
    Cause.REPLACEMENT_LOST: "its replacement {c.instance_id} is lost",
    Cause.PLAN_OUTDATED: "its work, its node or the cluster file has changed",
    Cause.SILENT: "it sent no report for {duration}",
    Cause.DISCONNECTED: "its connection closed, and it sent no more reports",
    Cause.UNREACHABLE: "it is unreachable: {subject} cannot reach it at {address}",
    Cause.CUT_OFF: "it is cut off: it cannot reach {subject} at {address}",
    Cause.RAYLET_SHUT_DOWN: "its raylet shut down",
    Cause.RAYLET_RESTARTED: "its raylet started again",
    Cause.RAYLET_EXITED: "its raylet exited{status}",
    Cause.FORGOTTEN: "the cluster no longer knows this node",
    Cause.VERSIONS_DIFFER: "it runs {c.versions}, and the head runs {c.head_versions}",
    Cause.INSTANCE_NOT_EXPECTED: "the cluster does not expect instance {c.instance_id}",
    # Instances.
    Cause.LAUNCH_FAILED: "its launch failed",
    Cause.LAUNCH_CANCELLED: "its launch was cancelled, as nothing needs it",
    Cause.JOIN_TIMED_OUT: "{c.instance_id} did not join in {duration}",
    Cause.GOES_WITH_INSTANCE: "it goes with {c.instance_id}",
    Cause.INSTANCE_EXITED: "it exited",
    Cause.NOT_LISTED: "the provider no longer lists it",
    Cause.CANNOT_LIST: "cannot list instances",
    Cause.PROVIDER_TIMED_OUT: "the provider did not answer in {seconds} s",
    Cause.CLUSTER_SHUT_DOWN: "the cluster was shut down",
    Cause.NO_PYTHON: "it has no Python",
    Cause.PYTHON_TOO_OLD: "its Python is too old for Roost",
    Cause.PYTHON_DIFFERS: "its Python is not the head's",
    Cause.NO_KIT: "the cluster has no packages for its platform",
    Cause.KIT_FAILED: "it could not get Roost from the cluster",
    Cause.TICKET_SPENT: "its ticket for the cluster's secrets was already used",
    Cause.TICKET_EXPIRED: "its ticket for the cluster's secrets has expired",
}


def cause_words(cause: Cause | None) -> str:
    """Return a cause as a clause, such as `node w-2 is gone: it was idle`. Empty if it is unset."""
    if cause is None or not cause.code:
        return ""
    # A code that this release lacks can only be in a report that no raylet of it sent.
    template = TEMPLATES.get(cause.code, "")
    behind = cause_words(cause.behind)
    clauses = [template.format(**_fields(cause, behind)) if "{" in template else template]
    if "{behind}" not in template:
        clauses.append(behind)
    if cause.HasField("shape"):
        clauses.append(_lacking(cause))
    clauses.append(cause.text)
    return ": ".join(filter(None, clauses))


def _fields(cause: Cause, behind: str) -> dict[str, object]:
    """Return the values that the templates of causes may refer to."""
    return {
        "c": cause,
        "behind": behind,
        "subject": _title(cause.subject),
        "node_or_it": f"node {cause.node_id}" if cause.node_id else "it",
        "address": cause.address or "its address",
        "duration": duration(cause.duration_ms),
        "seconds": round(cause.duration_ms / 1000),
        "signal": cause.signal_name or f"signal {cause.signal}",
        "status": _raylet_status(cause),
        "parts": listed([cause_words(part) for part in cause.parts], "; ", "; ", of=cause.count),
    }


def _title(subject: CauseSubject) -> str:
    return "the head" if subject.head else f"{subject.kind} {subject.name or subject.id[:8]}"


def _lacking(cause: Cause) -> str:
    """Return what the cause's node lacks for its shape."""
    # Imported here, as every raylet loads this module at its start and few need these.
    from roost.core.explain.near_misses import gaps
    from roost.core.fit.resources import FreeResources
    from roost.core.state.verdicts import EmptyNode

    resources = FreeResources.of(dict(cause.offer.amounts), dict(cause.offer.selector))
    return gaps(Shape.from_proto(cause.shape), [EmptyNode(_title(cause.subject), resources)])


def _raylet_status(cause: Cause) -> str:
    if cause.signal:
        return f" on signal {cause.signal}"
    return f" with status {cause.exit_code}" if cause.HasField("exit_code") else ""
