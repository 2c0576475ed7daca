"""What an export keeps. It is an allow-list, so a field that is added later is left out."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from roost.core.model.reasons import ReasonCode
from roost.core.views.descriptions import MAX_NAME_CHARS, default_job_name
from roost.history.causes import LEFT_OUT, own_words
from roost.internal import events_pb2 as events
from roost.internal import snapshot_pb2 as records
from roost.internal import types_pb2 as types

# By message: the fields that hold only ids, names, labels, amounts, times and other messages.
KEPT = {
    "Shape": "amounts selector",
    "ShapeCount": "shape count",
    "DeviceShare": "resource index units",
    "BundleRef": "group_id index",
    "Preference": "spread node_id spills",
    "TaskClass": "job_id shape bundle priority preference",
    "Awaited": "demand_ids lease_ids untimed task_name paused since_ms",
    "FunctionCount": "name count",
    "NodeInfo": "id address hostname pid head node_type instance_id resources labels versions",
    "JobSpec": "id namespace home_id home_address shape priority max_resources parent_id",
    "ActorSpec": """id job_id home_id class_name name namespace detached shape needs_cpu_to_place
        bundle priority max_restarts awaits_inputs preference submitted_us""",
    "GroupSpec": "id job_id name namespace bundles strategy priority creator_id submitted_us",
    "Earmark": "demand_id count bundles",
    "NodeType": """name resources labels min_workers max_workers initial_workers hosts suspended
        price_micros idle_timeout_ms""",
    "ClusterSpec": """name head_type node_types max_workers autoscaling upscaling_speed
        idle_timeout_ms launch_timeout_ms provider dialect""",
    "Batch": "format sequence epoch time_ms events clock_offset_ms",
    "Event": """cause spec_applied autoscaler_changed node_joined node_refused node_use_changed
        drain_started drain_called_off node_died job_started job_ended floor_set backlog_changed
        backlog_ended reason_changed preference_dropped hold_started hold_ended actor_created
        actor_scheduled actor_started actor_restarting actor_died actor_adopted group_created
        group_placed group_removed bundle_freed group_yielded lease_granted lease_lent
        lease_recalled lease_revoked lease_ended lease_preparing lease_blocked instance_launched
        instance_earmarked instance_stopping instance_stop_failed instance_ended type_backed_off
        launches_deferred instance_delayed""",
    "Subject": "id",
    "Ended": "id cut_off_from",
    "AutoscalerChanged": "up",
    "NodeUseChanged": "id pinned",
    "DrainStarted": "id idle requested deadline_ms",
    "JobEnded": "id state exit_code",
    "FloorSet": "job_id shapes",
    "BacklogChanged": "id home_id task_class wanted name depth functions",
    "BacklogEnded": "id home_id group_removed name job_id",
    "ReasonChanged": "id reasons",
    "LoggedReason": "code outlook count outside_queue task_name since_ms",
    "HoldStarted": "id places",
    "HoldEnded": "id lapsed",
    "ActorStopped": "id failure crashed_early restart_at_ms",
    "ActorAdopted": "id home_id",
    "GroupPlaced": "id bundles",
    "BundlePlaced": "index node_id devices",
    "LeaseGranted": "id demand_id node_id devices bundle",
    "LeaseLent": "id lent",
    "LeasePreparing": "id preparing",
    "LeaseBlocked": "id awaited",
    "LeaseChanged": "id task_name crash",
    "InstanceLaunched": "id node_type replica_id earmarks",
    "InstanceEarmarked": "id earmarks",
    "TypeBackedOff": "node_type retry_at_ms avoid_until_ms",
    "LaunchesDeferred": "group_ids",
    "Snapshot": """format sequence time_ms spec autoscaler_up last_ordinal last_lease launches
        launch_sequence asks nodes instances jobs actors groups backlogs floors leases back_offs
        gathering deferred_groups busy_hold clock_offset_ms""",
    "AskRecord": "place hold bundle accounts spread favourite",
    "AllocationRecord": "amounts devices",
    "NodeRecord": "info order idle_since_ms state drain pinned last_spread",
    "DrainRecord": "sequence idle requested deadline_ms",
    "InstanceRecord": "id node_type replica_id launched_ms earmarks state node_id",
    "DemandRecord": """id name job_id home_id priority age waiting_since_ms passed_since_sequence
        passed_since_ms ask fallback""",
    "JobRecord": "demand spec state sequence created_ms node_id exit_code visited",
    "ActorRecord": """demand spec awaits_inputs state incarnation restarts node_id failure
        early_crashes restart_at_ms""",
    "GroupRecord": "demand spec created_ms accounts state placed_ms placed lost_node_id",
    "ReservationRecord": "bundle sequence ending",
    "BacklogRecord": "demand wanted depth functions",
    "FloorRecord": "demand shapes",
    "LeaseRecord": """id sequence node_id allocation bundle demand_id kind home_id accounts spread
        state lent preparing_since_ms awaited""",
    "BackOffRecord": "last failures failed_ms",
    "GatheringRecord": "group_id instance_ids",
    "BusyHoldRecord": "demand_id held started_sequence started_ms progress_ms accounts",
    "HeldRecord": "node_id allocation",
}
# Why work ended. Only Roost's own words are kept.
_CAUSES = """JobEnded.detail BacklogEnded.refusal ActorStopped.detail LeaseChanged.detail
    JobRecord.detail ActorRecord.detail LeaseRecord.detail"""
# The same for nodes and launches, whose causes a later reason may quote.
_QUOTED_CAUSES = """Ended.detail DrainStarted.detail TypeBackedOff.error NodeRecord.detail
    InstanceRecord.detail InstanceRecord.stop_error"""
_JOB = re.compile("[Jj]ob ")
_WORD = re.compile(r"[\w-]")

_Rewrite = Callable[[Any, Any], Any]


class Redactor:
    """Give it the snapshot, and then each batch in order: later texts quote earlier ones."""

    def __init__(self) -> None:
        # What stands for each command line that is a job's name, and for each cause that was cut.
        self._names: dict[str, str] = {}
        self._causes: dict[str, str] = {}
        self._configs: dict[str, str] = {}
        # By field: from the message and the value to the value that is exported.
        self.rewrites: dict[str, _Rewrite] = {
            **dict.fromkeys(_CAUSES.split(), lambda _, cause: own_words(cause)),
            **dict.fromkeys(_QUOTED_CAUSES.split(), self._quoted_cause),
            "HoldEnded.detail": self._without_quotes,
            "LoggedReason.detail": self._reason_detail,
            "LoggedReason.fix": self._without_quotes,
            "JobSpec.name": self._job_name,
            # The fold tells a submitted job from a driver by its having a command.
            "JobSpec.command": lambda *_: [LEFT_OUT],
            "NodeType.node_config_json": self._node_config,
        }

    def strip(self, message: events.Batch | records.Snapshot) -> None:
        message.DiscardUnknownFields()
        self._strip(message)
        for job in message.jobs if isinstance(message, records.Snapshot) else ():
            job.demand.name = job.spec.name

    def _strip(self, message: Message) -> None:
        kind: Any = message.DESCRIPTOR
        kept, changes = _kept(kind.name), {}
        for field, value in message.ListFields():
            if field.name not in kept:
                rewrite = self.rewrites.get(f"{kind.name}.{field.name}")
                changes[field.name] = rewrite(message, value) if rewrite else None
            elif field.message_type and not _is_all_kept(field.message_type):
                for part in [value] if isinstance(value, Message) else value:
                    self._strip(part)
        for name, value in changes.items():
            message.ClearField(name)
            if isinstance(value, list):
                getattr(message, name).extend(value)
            elif value:
                setattr(message, name, value)

    def _job_name(self, spec: types.JobSpec, name: str) -> str:
        if name != default_job_name(spec.command):
            return name
        self._names[name] = spec.id[:8]
        return ""

    def _node_config(self, _: Message, config: str) -> str:
        """The fold asks only whether two are the same."""
        return self._configs.setdefault(config, f'{{"left_out": {len(self._configs)}}}')

    def _quoted_cause(self, _: Message, cause: str) -> str:
        if (words := own_words(cause)) != cause:
            self._causes[cause] = words
        return words

    def _reason_detail(self, reason: events.LoggedReason, detail: str) -> str:
        if reason.code == ReasonCode.PREPARING_ENV:
            # The rest is the installer's last line.
            return detail.partition(": ")[0]
        return self._without_quotes(reason, detail)

    def _without_quotes(self, _: Message, text: str) -> str:
        """For the explainer's words, which quote only what came earlier in the log."""
        for cause in sorted((c for c in self._causes if c in text), key=len, reverse=True):
            text = text.replace(f": {cause}", f": {self._causes[cause]}")
        at = 0
        while match := _JOB.search(text, at):
            at = match.end()
            ends = range(min(at + MAX_NAME_CHARS, len(text)), at, -1)
            whole = (end for end in ends if not _WORD.match(text, end))
            if end := next((end for end in whole if text[at:end] in self._names), 0):
                text = text[:at] + self._names[text[at:end]] + text[end:]
        return text


@cache
def _kept(name: str) -> frozenset[str]:
    return frozenset(KEPT.get(name, "").split())


@cache
def _is_all_kept(kind: Descriptor) -> bool:
    """Such a message need not be looked into. A map is kept whole with its field."""
    if kind.GetOptions().map_entry:
        return all(field.message_type is None for field in kind.fields)
    return all(
        field.name in _kept(kind.name)
        and (field.message_type is None or _is_all_kept(field.message_type))
        for field in kind.fields
    )
