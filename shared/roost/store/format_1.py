"""The migration of format 1: its batches, snapshots and reports become today's as they are read.

Format 1 stored each cause as an English sentence, in the fields whose names start with `old_`.
This is the only module that reads those fields or knows those sentences. It changes the message
that it is given, and never what is stored.

A sentence that is not recognised is kept whole as `text`, so it reads as it did and an export
leaves it out. A pattern here must therefore capture only what is safe to export.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from roost.core.model.causes import MAX_CHAIN_LENGTH
from roost.core.model.reasons import ReasonCode
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Batch, Event, LoggedReason
from roost.internal.reports_pb2 import LEASE_PHASE_PREPARING, Report
from roost.internal.snapshot_pb2 import Snapshot

# The format that this migration produces.
_FORMAT = 2

# Regular expressions by code. `re` compiles each at its first use, which keeps start-up quick.
_Patterns = Mapping[Cause.Code.ValueType, str]

# A group's name is the field of Cause that it fills, or else one that `_fill` converts.
_NUMBER = r"(?:0|[1-9][0-9]{0,8})"
_THOUSANDS = r"(?:0|[1-9][0-9]{0,2}(?:,[0-9]{3}){0,4})"
_ID = r"[\w.:-]+"
_NODE = rf"(?:(?P<head>the head)|(?P<kind>node) (?P<name>{_ID}))"
_NODE_OR_IT = rf"(?:it|node (?P<node_id>{_ID}))"
_GROUP = r"(?P<kind>group) (?P<name>(?:(?!: )[^\n]){1,200}?)"
_INSTANCE = r"(?P<instance_id>[\w.-]+)"
_NODE_TYPE = r"node type (?P<node_type>\S+)"
_ADDRESS = r"(?:its address|(?P<address>[\w.:\[\]-]+))"
_DURATION = rf"(?:(?P<seconds>{_NUMBER}) s|(?P<minutes>{_NUMBER}) min)"
_SIGNAL = rf"(?:(?P<signal_name>SIG[A-Z0-9]+)|signal (?P<signal>{_NUMBER}))"
_REASON = rf"(?P<reason_code>{'|'.join(ReasonCode)})"
_BEHIND = r"(?P<behind>.+)"
_AND_BEHIND = rf"(?:: {_BEHIND})?"
_AND_TEXT = r"(?:: (?P<text>.+))?"

_CAUSES: _Patterns = {
    # The first two end nearly every lease.
    Cause.HOME_GAVE_UP: "its home gave it up",
    Cause.TASKS_DONE: "its tasks are done",
    Cause.CANCELLED: "it was cancelled",
    Cause.DRIVER_LEFT: "its driver left",
    Cause.JOB_ENDED: f"its job ended{_AND_BEHIND}",
    Cause.COMMAND_ENDED: "its command (?P<exit>(?:exited|was killed) .+)",
    Cause.PROCESS_NOT_STARTED: f"its process could not start{_AND_TEXT}",
    Cause.FOLDER_UNUSABLE: f"its folder cannot be used{_AND_TEXT}",
    Cause.KILL_REQUESTED: "it was killed",
    Cause.KILLED: r"it was killed by kill\(\)",
    Cause.KILLED_TO_RESTART: r"it was killed by kill\(no_restart=False\)",
    Cause.NO_HANDLE_LEFT: "no handle to it was left",
    Cause.CALLED_EXIT_ACTOR: r"it called exit_actor\(\)",
    Cause.CALLED_SYS_EXIT: r"it called sys\.exit\(\)",
    Cause.CAN_NEVER_RUN: f"it can never run: {_REASON}{_AND_TEXT}",
    Cause.OWNER_LOST: f"its owner was lost, as {_BEHIND}",
    Cause.CONSTRUCTOR_LOST: f"its class and arguments are lost{_AND_TEXT}",
    Cause.WORKER_ENDED: (
        rf"its worker \(pid (?P<pid>{_NUMBER}) on node (?P<node_id>\w+)\) "
        "(?P<exit>(?:exited|was killed) .+)"
    ),
    Cause.WORKER_NOT_STARTED: f"its worker could not start{_AND_TEXT}",
    Cause.ENVIRONMENT_FAILED: "its runtime environment could not be set up",
    Cause.PROCESS_GONE: "its process is gone",
    Cause.LEASE_ENDED: "its lease ended",
    Cause.NODE_DRAINING: "its node is draining",
    Cause.REMOVED: "it was removed",
    Cause.GROUP_REMOVED: f"{_GROUP} was removed",
    Cause.GROUP_YIELDED: f"{_GROUP} let go of its bundles, as (?P<behind>it and group .+)",
    Cause.BLOCKED_EACH_OTHER: f"it and {_GROUP} blocked each other",
    Cause.OVER_JOB_CAP: (
        r"JOB_LIMIT: it needs (?P<needed>[\w.]+) of (?P<resource>\S+), and the max_resources "
        r"of its job allow (?P<allowed>[\w.]+)"
    ),
    Cause.PINNED: f"it is pinned, and {_BEHIND}",
    Cause.NODE_UNKNOWN: f"node (?P<node_id>{_ID}) is not in the cluster",
    Cause.NODE_TOO_SMALL: f"its node can never hold it{_AND_TEXT}",
    Cause.NODE_GONE: f"{_NODE} is gone{_AND_BEHIND}",
    Cause.NODE_LEAVING: f"{_NODE} is leaving{_AND_BEHIND}",
    Cause.NODE_LOST: f"{_NODE} was lost, as (?P<behind>it is (?:unreachable|cut off).*)",
    Cause.GOES_WITH_NODE: f"it goes with {_NODE}{_AND_BEHIND}",
    Cause.NODE_IN_USE: f"{_NODE} is in use",
    Cause.IDLE: "it was idle",
    Cause.DRAIN_REQUESTED: "it was drained on request",
    Cause.PREEMPTED: f"{_NODE_OR_IT} was preempted",
    Cause.DRAIN_DEADLINE_PASSED: f"{_NODE_OR_IT} was drained, and the deadline passed",
    Cause.STOPPED: f"{_NODE_OR_IT} was stopped",
    Cause.NAMED_BY_WORK: "waiting work names it",
    Cause.ALLOWED_BY_FILE: "the cluster file allows it",
    Cause.TYPE_REMOVED: f"{_NODE_TYPE} was removed",
    Cause.TYPE_SUSPENDED: f"{_NODE_TYPE} is suspended",
    Cause.TYPE_CHANGED: f"{_NODE_TYPE} has changed",
    Cause.MAX_WORKERS_LOWERED: "max_workers was lowered",
    Cause.SILENT: f"it sent no report for (?P<seconds>{_NUMBER}) s",
    Cause.DISCONNECTED: "its connection closed, and it sent no more reports",
    Cause.UNREACHABLE: f"it is unreachable: {_NODE} cannot reach it at {_ADDRESS}",
    Cause.CUT_OFF: f"it is cut off: it cannot reach {_NODE} at {_ADDRESS}",
    Cause.RAYLET_SHUT_DOWN: "its raylet shut down",
    Cause.RAYLET_RESTARTED: "its raylet started again",
    Cause.RAYLET_EXITED: (
        f"its raylet exited(?: on signal (?P<signal>{_NUMBER})"
        f"| with status (?P<exit_code>{_NUMBER}))?{_AND_TEXT}"
    ),
    Cause.FORGOTTEN: "the cluster no longer knows this node",
    Cause.INSTANCE_NOT_EXPECTED: f"the cluster does not expect instance {_INSTANCE}",
    Cause.LAUNCH_FAILED: f"its launch failed{_AND_BEHIND}",
    Cause.LAUNCH_CANCELLED: "its launch was cancelled, as nothing needs it",
    Cause.JOIN_TIMED_OUT: f"{_INSTANCE} did not join in {_DURATION}{_AND_BEHIND}",
    Cause.GOES_WITH_INSTANCE: f"it goes with {_INSTANCE}{_AND_BEHIND}",
    Cause.INSTANCE_EXITED: "it exited",
    Cause.NOT_LISTED: "the provider no longer lists it",
    Cause.CANNOT_LIST: f"cannot list instances{_AND_BEHIND}",
    Cause.PROVIDER_TIMED_OUT: f"the provider did not answer in (?P<seconds>{_NUMBER}) s",
    Cause.CLUSTER_SHUT_DOWN: "the cluster was shut down",
}
# What follows `its worker` or `its command`.
_EXITS: _Patterns = {
    Cause.EXITED: f"exited with code (?P<exit_code>{_NUMBER})",
    Cause.SIGNALLED: f"was killed by {_SIGNAL}",
    Cause.SIGNALLED_BY_OTHER: (
        f"was killed by {_SIGNAL}, which Roost did not send: a likely cause is lack of memory"
    ),
    Cause.KILLED_BY_KERNEL: "was killed by the kernel for lack of memory",
    Cause.KILLED_FOR_MEMORY: (
        f"was killed for lack of memory: it held (?P<worker_mib>{_THOUSANDS}) MiB, and its "
        f"node used (?P<used_mib>{_THOUSANDS}) of (?P<limit_mib>{_THOUSANDS}) MiB, which is "
        r"over (?P<variable>\w+)=(?P<threshold>[0-9]+(?:\.[0-9]+)?)\. Use less, or ask for "
        "`memory` so that less runs at once"
    ),
}
# Only the GCS wrote why a hold ended, so here a name may be any text.
_HOLD_ENDINGS: _Patterns = {
    Cause.OTHER_MORE_URGENT: "(?P<kind>task|actor|job|group) (?P<name>.+) is more urgent",
    Cause.HOLD_LAPSED: f"nothing ended there for {_DURATION}",
    Cause.REASON_CHANGED: f"its reason is now {_REASON}",
}


def migrate_batch(batch: Batch) -> None:
    for event in batch.events:
        _migrate_event(event)
    batch.format = _FORMAT


def migrate_snapshot(snapshot: Snapshot) -> None:
    """Turn the sentences in a snapshot's records into causes, in place."""
    for record in (
        *snapshot.nodes,
        *snapshot.instances,
        *snapshot.jobs,
        *snapshot.actors,
        *snapshot.leases,
        *(back_off.last for back_off in snapshot.back_offs),
    ):
        _move(record)
    for instance in snapshot.instances:
        _move(instance, "old_stop_error", "stop_failure")
    demands: Iterable[Any] = (
        *snapshot.jobs,
        *snapshot.actors,
        *snapshot.groups,
        *snapshot.backlogs,
        *snapshot.floors,
    )
    for each in demands:
        _migrate_reasons(each.demand.reasons)
    snapshot.format = _FORMAT


def migrate_report(report: Report) -> None:
    """Migrate a report that was still unread in Redis when its cluster was upgraded."""
    for lease in report.node.hosted:
        if lease.phase == LEASE_PHASE_PREPARING and lease.old_detail:
            lease.step, lease.old_detail = lease.old_detail, ""
        _move(lease)
    for observation in report.autoscaler.observations:
        kind = observation.WhichOneof("kind") or ""
        if kind.startswith("old_"):
            # Setting the new field clears the old one, as both are in one `oneof`.
            cause = parse_cause(getattr(observation, kind))
            getattr(observation, kind.removeprefix("old_")).CopyFrom(cause)
    report.format = _FORMAT


def parse_cause(words: str, patterns: _Patterns = _CAUSES, depth: int = 1) -> Cause:
    """Return the cause that format 1 stored as these words. No words give an empty cause."""
    if not words:
        return Cause()
    if depth < MAX_CHAIN_LENGTH:
        for code, pattern in patterns.items():
            if match := re.fullmatch(pattern, words, re.DOTALL):
                cause = Cause(code=code)
                for name, value in match.groupdict().items():
                    if value is not None:
                        _fill(cause, name, value, depth)
                return cause
    return Cause(code=Cause.UNRECOGNISED, text=words)


def _fill(cause: Cause, name: str, value: str, depth: int) -> None:
    """Set the field that a named group of a pattern stands for."""
    match name:
        case "behind":
            cause.behind.CopyFrom(parse_cause(value, _CAUSES, depth + 1))
        case "exit":
            cause.behind.CopyFrom(parse_cause(value, _EXITS, depth + 1))
        case "head":
            cause.subject.kind, cause.subject.head = "node", True
        case "kind" | "name":
            setattr(cause.subject, name, value)
        case "seconds":
            cause.duration_ms = int(value) * 1000
        case "minutes":
            cause.duration_ms = int(value) * 60_000
        case "pid" | "exit_code" | "signal":
            setattr(cause, name, int(value))
        case "worker_mib" | "used_mib" | "limit_mib":
            setattr(cause.memory, name, int(value.replace(",", "")))
        case "threshold":
            cause.memory.threshold = float(value)
        case "variable":
            cause.memory.variable = value
        case "resource" | "needed" | "allowed":
            setattr(cause.job_cap, name, value)
        case _:
            setattr(cause, name, value)


def _migrate_event(event: Event) -> None:
    """Bring one event up to date, in place: its causes, and fields that format 1 lacked."""
    kind = event.WhichOneof("kind")
    if kind is None:
        return
    body = getattr(event, kind)
    if hasattr(body, "old_detail"):
        _move(body, patterns=_HOLD_ENDINGS if kind == "hold_ended" else _CAUSES)
    if kind == "lease_ended" and body.HasField("crash"):
        _move(body.crash)
    elif kind == "node_died" and body.old_cut_off_from:
        body.cause.subject.id, body.old_cut_off_from = body.old_cut_off_from, ""
    elif kind == "backlog_ended":
        # The code of its cause says as much.
        body.old_group_removed = False
        # The first release wrote neither the job's id nor a last count of the backlog's tasks.
        body.count_is_stale = not body.job_id
        # Nor did it name a backlog that it refused at once, and history tells only of named ones.
        if body.cause.code == Cause.OVER_JOB_CAP and not body.name:
            body.name = body.id[:8]
    elif kind == "reason_changed":
        _migrate_reasons(body.reasons)


def _migrate_reasons(reasons: Iterable[LoggedReason]) -> None:
    for reason in reasons:
        if reason.code == ReasonCode.PREPARING_ENV:
            # The first release had no `outside_queue`, and this was its only reason of that kind.
            reason.outside_queue = True
            reason.free_text = reason.detail.partition(": ")[2]


def _move(
    message: Any, old: str = "old_detail", new: str = "cause", patterns: _Patterns = _CAUSES
) -> None:
    """Replace the sentence in one field of a message with its cause in another."""
    if words := getattr(message, old):
        getattr(message, new).CopyFrom(parse_cause(words, patterns))
        message.ClearField(old)
