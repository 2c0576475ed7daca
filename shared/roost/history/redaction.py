"""Strip a snapshot and the batches after it of all that an export must not carry.

`KEPT` is an allow-list of fields, so a field that is added later is left out until it is listed.
A cause keeps its code and Roost's own fields, and loses its free text. A reason is logged in words
that may quote a cause or a job's command line, so those quotations are replaced as well.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from roost.core.explain.cause_words import cause_words
from roost.core.state.demands import Job
from roost.core.views.descriptions import MAX_NAME_CHARS, default_job_name
from roost.internal import events_pb2 as events
from roost.internal import snapshot_pb2 as records
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause, CauseSubject

LEFT_OUT = "(left out of the export)"

# By message: the fields that hold only ids, names, labels, amounts, times and other messages.
KEPT = {
    "Shape": "amounts selector choices limit_key per_node",
    "Selector": "requirements",
    "ShapeCount": "shape count",
    "DeviceShare": "resource index units",
    "BundleRef": "group_id index",
    "Preference": "spread node_id spills",
    "TaskClass": "job_id shape bundle priority preference preemptible",
    "Awaited": "demand_ids lease_ids untimed task_name paused since_ms",
    "FunctionCount": "name count",
    "NodeInfo": """id address hostname pid head node_type instance_id resources labels versions
        object_store_bytes""",
    "JobSpec": """id namespace home_id home_address shape priority max_resources parent_id retries
        parent_try queue preemptible""",
    "ActorSpec": """id job_id home_id class_name name namespace detached shape needs_cpu_to_place
        bundle priority max_restarts awaits_inputs preference submitted_us replaceable
        preemptible""",
    "GroupSpec": """id job_id name namespace bundles strategy priority creator_id submitted_us
        replaceable preemptible""",
    "Earmark": "demand_id count bundles",
    "NodeType": """name resources labels min_workers max_workers initial_workers hosts suspended
        price_micros idle_timeout_ms detects_memory detected_memory""",
    "ClusterSpec": """name head_type node_types max_workers autoscaling upscaling_speed
        idle_timeout_ms launch_timeout_ms provider dialect queues preemption_grace_ms
        min_runtime_ms consolidation""",
    "ConsolidationSpec": "enabled max_nodes after_ms min_saving",
    "Destination": "demand_id target_id count",
    "Move": "id node_ids instance_ids destinations drained_ms saving_micros last_lease",
    "QueueSpec": "name guaranteed limit weight",
    "Cause": """code behind subject node_id instance_id job_id node_type address duration_ms pid
        exit_code signal signal_name reason_code versions head_versions memory job_cap parts count
        shape offer failed_ids queue""",
    "CauseSubject": "id kind head",
    "MemoryShortage": "worker_mib used_mib limit_mib threshold variable",
    "JobCapExcess": "resource needed allowed",
    "Batch": "format sequence epoch time_ms events clock_offset_ms store_healed skipped_leases",
    "StoreHealed": "last_kept_ms history_lost",
    "Event": """trigger_id spec_applied autoscaler_changed node_joined node_refused node_use_changed
        drain_started drain_called_off node_died job_started job_ended floor_set backlog_changed
        move_planned move_ended
        backlog_ended reason_changed preference_dropped hold_started hold_ended actor_created
        actor_scheduled actor_started actor_restarting actor_died actor_adopted group_created
        group_placed group_removed bundle_freed group_yielded lease_granted lease_lent
        lease_recalled lease_revoked lease_ended lease_preparing lease_blocked instance_launched
        instance_earmarked instance_stopping instance_stop_failed instance_ended type_backed_off
        launches_deferred instance_delayed try_started job_requeued actor_unscheduled job_deleted
        job_failed work_observed preemption_started preemption_called_off nominations_set""",
    "Subject": "id",
    "Ended": "id cause",
    "AutoscalerChanged": "up",
    "NodeUseChanged": "id pinned",
    "DrainStarted": "id cause idle requested deadline_ms",
    "JobEnded": "id state exit_code cause",
    "TryStarted": "id job_id try_number",
    "JobRequeued": "id cause lost_try retries lease_ids",
    "FloorSet": "job_id shapes",
    "BacklogChanged": "id home_id task_class wanted name depth functions streaming",
    "WorkObserved": "id title job_id amounts bundle",
    "BacklogEnded": "id home_id cause name job_id count_is_stale",
    "ReasonChanged": "id reasons",
    "LoggedReason": "code outlook count outside_queue task_name since_ms",
    "PreemptionChanged": "id group_id cause deadline_ms",
    "NominationsSet": "id nominations",
    "NominatedPlaces": "places for_guarantee",
    "HoldStarted": "id places",
    "HoldEnded": "id cause lapsed",
    "ActorStopped": "id cause failure crashed_early restart_at_ms",
    "ActorAdopted": "id home_id",
    "GroupPlaced": "id bundles",
    "BundlePlaced": "index node_id devices",
    "LeaseGranted": "id demand_id node_id devices bundle",
    "LeaseLent": "id lent",
    "LeasePreparing": "id preparing",
    "LeaseBlocked": "id awaited",
    "LeaseChanged": "id cause task_name crash",
    "InstanceLaunched": "id node_type replica_id earmarks launched_ms for_move",
    "InstanceEarmarked": "id earmarks",
    "TypeBackedOff": "node_type cause retry_at_ms avoid_until_ms",
    "LaunchesDeferred": "group_ids",
    "Snapshot": """format sequence time_ms spec autoscaler_up last_ordinal last_lease launches
        launch_sequence usual_shapes asks nodes instances jobs actors groups backlogs floors leases
        back_offs earmarked_instances deferred_groups busy_hold clock_offset_ms preemptions
        nominations moves""",
    "UsualShapesRecord": "counts recent due_in",
    "AskRecord": "to_place to_run bundle accounts spread preferred_node_id",
    "AllocationRecord": "amounts devices counts",
    "NodeRecord": """info order idle_since_ms state drain pinned last_spread cause changed_ms
        moves_called_off granted_ms""",
    "DrainRecord": "sequence idle requested deadline_ms",
    "InstanceRecord": """id node_type replica_id launched_ms earmarks state node_id cause
        stop_failure ended_ms""",
    "DemandRecord": """id name job_id home_id priority age waiting_since_ms passed_since_sequence
        passed_since_ms ask fallback share_key preemptible gave_way""",
    "ShareKeyRecord": "queue job_id",
    "JobRecord": """demand spec state sequence created_ms node_id exit_code used_node_ids cause
        lost_tries try_started lost_lease_ids ended_ms deleted preemptions""",
    "ActorRecord": """demand spec awaits_inputs state incarnation restarts node_id failure
        early_crashes restart_at_ms cause ended_ms preemptions""",
    "GroupRecord": "demand spec created_ms accounts state placed_ms placed lost_node_id",
    "ReservationRecord": "bundle sequence ending started_ms",
    "BacklogRecord": "demand wanted depth functions streaming",
    "FloorRecord": "demand shapes",
    "LeaseRecord": """id sequence node_id allocation bundle demand_id kind home_id accounts spread
        state lent preparing_since_ms awaited cause share_key started_ms""",
    "BackOffRecord": "last failures failed_ms",
    "EarmarkedInstancesRecord": "group_id instance_ids",
    "BusyHoldRecord": "demand_id held started_sequence started_ms progress_ms accounts",
    "HeldRecord": "node_id allocation",
}
# The messages about nodes and launches. A later reason may quote their causes.
_QUOTED = frozenset(["Ended", "DrainStarted", "TypeBackedOff", "NodeRecord", "InstanceRecord"])

# From a message and the value of one of its fields to the value that is exported.
_Rewrite = Callable[[Any, Any], Any]


class Redactor:
    """Strips one export. Give it the snapshot and then each batch in order, as it remembers."""

    def __init__(self) -> None:
        # For each job that is named after its command line: by that name, the start of its id.
        self._command_names: dict[str, str] = {}
        # The names that users chose for their jobs.
        self._chosen_names: set[str] = set()
        # The words of each quotable cause that had free text, before and after it lost that.
        self._cut_causes: dict[str, str] = {}
        self._configs: dict[str, str] = {}
        # The fields that are neither kept as they are nor left out.
        self.rewrites: dict[str, _Rewrite] = {
            "Cause.text": lambda *_: LEFT_OUT,
            "CauseSubject.name": self._subject_name,
            "LoggedReason.detail": self._reason_detail,
            "LoggedReason.fix": lambda _, fix: self._without_quotes(fix),
            "JobSpec.name": self._job_name,
            # The fold tells a submitted job from a driver by its having a command.
            "JobSpec.command": lambda *_: [LEFT_OUT],
            "NodeType.node_config_json": self._node_config,
        }

    def strip(self, message: events.Batch | records.Snapshot) -> None:
        """Redact a snapshot or a batch in place."""
        message.DiscardUnknownFields()
        self._strip(message)
        for job in message.jobs if isinstance(message, records.Snapshot) else ():
            job.demand.name = job.spec.name

    def _strip(self, message: Message) -> None:
        """Keep, rewrite or clear each field of a message, at every depth."""
        kind: Any = message.DESCRIPTOR
        kept, changes = _kept(kind.name), {}
        for field, value in message.ListFields():
            if field.name not in kept:
                rewrite = self.rewrites.get(f"{kind.name}.{field.name}")
                changes[field.name] = rewrite(message, value) if rewrite else None
            elif kind.name in _QUOTED and isinstance(value, Cause):
                self._strip_quotable(value)
            elif field.message_type and not _is_all_kept(field.message_type):
                for part in [value] if isinstance(value, Message) else value:
                    self._strip(part)
        for name, value in changes.items():
            message.ClearField(name)
            if isinstance(value, list):
                getattr(message, name).extend(value)
            elif value:
                setattr(message, name, value)

    def _strip_quotable(self, cause: Cause) -> None:
        """Strip a cause, and remember how its words changed in case a reason quotes them."""
        before = cause_words(cause)
        self._strip(cause)
        after = cause_words(cause)
        if after != before:
            self._cut_causes[before] = after

    def _job_name(self, spec: types.JobSpec, name: str) -> str:
        """Return a job's name, or nothing if it is the start of its command line."""
        if name != default_job_name(spec.command):
            self._chosen_names.add(name)
            return name
        self._command_names[name] = spec.id[:8]
        return ""

    def _subject_name(self, subject: CauseSubject, name: str) -> str:
        """Return the name, unless it is a job's and may be a command line."""
        if subject.kind != Job.kind:
            return name
        if name in self._command_names:
            # A subject that was migrated has no id, by which to call it instead.
            return "" if subject.id else self._command_names[name]
        return name if name in self._chosen_names else ""

    def _node_config(self, _: Message, config: str) -> str:
        """Return a stand-in for a `node_config`. The fold asks only whether two are the same."""
        return self._configs.setdefault(config, f'{{"left_out": {len(self._configs)}}}')

    def _reason_detail(self, reason: events.LoggedReason, detail: str) -> str:
        """Return a reason's detail without the free text that it quotes."""
        if reason.free_text:
            detail, _, _ = detail.partition(f": {reason.free_text}")
        return self._without_quotes(detail)

    def _without_quotes(self, text: str) -> str:
        """Replace the free text and command lines, from earlier events, that a reason quotes."""
        quoted = [words for words in self._cut_causes if words in text]
        for words in sorted(quoted, key=len, reverse=True):
            text = text.replace(f": {words}", f": {self._cut_causes[words]}")
        # A job's title is its kind and then its name, and may start a sentence.
        for prefix in (f"{Job.kind} ", f"{Job.kind.capitalize()} "):
            at = text.find(prefix)
            while at >= 0:
                at += len(prefix)
                if name := self._command_name_at(text, at):
                    text = text[:at] + self._command_names[name] + text[at + len(name) :]
                at = text.find(prefix, at)
        return text

    def _command_name_at(self, text: str, start: int) -> str:
        """Return the longest command name that is at `start` and ends with a word, if any."""
        for end in range(min(start + MAX_NAME_CHARS, len(text)), start, -1):
            following = text[end : end + 1]
            inside_a_word = following.isalnum() or following in ("_", "-")
            if not inside_a_word and text[start:end] in self._command_names:
                return text[start:end]
        return ""


@cache
def _kept(name: str) -> frozenset[str]:
    return frozenset(KEPT.get(name, "").split())


@cache
def _is_all_kept(kind: Descriptor) -> bool:
    """True if a message has nothing to strip at any depth. A map is kept whole with its field."""
    if kind.GetOptions().map_entry:
        return all(field.message_type is None for field in kind.fields)
    # A message's own fields come first, which stops the recursion at a Cause inside a Cause.
    if not _kept(kind.name).issuperset(kind.fields_by_name):
        return False
    return all(_is_all_kept(field.message_type) for field in kind.fields if field.message_type)
