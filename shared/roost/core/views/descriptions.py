"""Describes each kind of event in one line, for `WatchEvents`.

The lines leave out users' code, arguments and environments.
"""

import shlex
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from roost.core.explain.cause_words import cause_words
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.phrases import listed
from roost.core.model.quantities import format_amounts
from roost.core.model.shapes import Shape
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Event
from roost.v1 import control_plane_pb2 as v1

MAX_NAME_CHARS = 40


def default_job_name(command: Iterable[str]) -> str:
    """Return the name of a submitted job that was given none: the start of its command line.

    An export recognises such a name by this function, and leaves it out.
    """
    return shlex.join(command)[:MAX_NAME_CHARS]


def subject_of(event: Event) -> str:
    """Return the id or name of what an event is about, or "" if it has none."""
    kind = event.WhichOneof("kind")
    if kind is None or not (key := _subject_key(kind)):
        return ""
    body = getattr(event, kind)
    # A preemption names either a lease or a group.
    return str(getattr(body, key) or getattr(body, "group_id", ""))


@cache
def _subject_key(kind: str) -> str:
    """Return the name of the field that identifies the subject of this kind of event."""
    body = getattr(Event(), kind)
    keys = ("id", "group_id", "node_type", "job_id", "name")
    return next((key for key in keys if hasattr(body, key)), "")


def describe(event: Event) -> v1.Event:
    """Return an event as `WatchEvents` shows it: its kind, its subject, and a line for people."""
    kind = event.WhichOneof("kind") or "unknown"
    description = kind.replace("_", " ")
    if kind in _PARTICULARS and (particulars := _PARTICULARS[kind](getattr(event, kind))):
        description += f": {particulars}"
    return v1.Event(kind=kind, subject=subject_of(event), description=description)


def _cause(event: Any) -> str:
    return cause_words(event.cause)


def _offer(node: types.NodeInfo) -> str:
    offered = format_amounts(sorted(node.resources.items()))
    return f"{node.instance_id or node.node_type} {offered}".strip()


def _floor(event: events.FloorSet) -> str:
    shapes = [f"{each.count} x {Shape.from_proto(each.shape)}" for each in event.shapes]
    return ", ".join(shapes) or "none"


def _reasons(event: events.ReasonChanged) -> str:
    return " ".join(f"{each.code}. {each.detail}" for each in event.reasons) or "no longer waits"


def _awaited(event: events.LeaseBlocked) -> str:
    names = [*event.awaited.demand_ids, *(f"lease {id}" for id in event.awaited.lease_ids)]
    return f"on {listed(names)}" if names else "no longer"


def _node_ids(places: Iterable[events.BundlePlaced]) -> str:
    return ", ".join(dict.fromkeys(place.node_id for place in places))


def _nominated(event: events.NominationsSet) -> str:
    return _node_ids(place for each in event.nominations for place in each.places) or "none"


# By kind of event: from its body to the words that follow the kind's name.
_PARTICULARS: dict[str, Callable[[Any], str]] = for_every_kind(
    {
        "spec_applied": lambda spec: ", ".join(each.name for each in spec.node_types),
        "autoscaler_changed": lambda event: "up" if event.up else "down",
        "node_joined": _offer,
        "node_refused": _cause,
        "node_use_changed": lambda event: "needed" if event.pinned else "not needed",
        "drain_started": _cause,
        "drain_called_off": _cause,
        "node_died": _cause,
        "move_planned": lambda move: f"to empty {listed(move.node_ids)}",
        "move_ended": _cause,
        "job_started": lambda spec: str(spec.name),
        "job_ended": lambda event: f"{event.state} {_cause(event)}".strip(),
        "job_failed": _cause,
        "try_started": lambda event: f"try {event.try_number} of {event.job_id}",
        "job_requeued": _cause,
        "floor_set": _floor,
        "backlog_changed": lambda event: f"{event.wanted} x {event.name}",
        "backlog_ended": _cause,
        "reason_changed": _reasons,
        "preference_dropped": _cause,
        "hold_started": lambda event: _node_ids(event.places) or "under its job's cap",
        "hold_ended": _cause,
        "preemption_started": _cause,
        "nominations_set": _nominated,
        "actor_created": lambda spec: f"{spec.class_name} {Shape.from_proto(spec.shape)}",
        "actor_restarting": _cause,
        "actor_died": _cause,
        "actor_adopted": lambda event: f"by {event.home_id}",
        "group_created": lambda spec: f"{len(spec.bundles)} bundles, {spec.strategy}",
        "group_placed": lambda event: _node_ids(event.bundles),
        "group_removed": _cause,
        "bundle_freed": lambda bundle: f"bundle {bundle.index}",
        "group_yielded": _cause,
        "lease_granted": lambda event: f"to {event.demand_id} on {event.node_id}",
        "lease_lent": lambda event: "blocked" if event.lent else "resumed",
        "lease_recalled": _cause,
        "lease_revoked": _cause,
        "lease_ended": _cause,
        "lease_preparing": lambda event: (
            "its environment is building" if event.preparing else "its environment is built"
        ),
        "lease_blocked": _awaited,
        "instance_launched": lambda event: str(event.node_type),
        "instance_delayed": _cause,
        "instance_stopping": _cause,
        "instance_stop_failed": _cause,
        "type_backed_off": _cause,
        "launches_deferred": lambda event: ", ".join(event.group_ids) or "none",
    },
    ignored="""actor_scheduled actor_unscheduled actor_started instance_earmarked instance_ended
        job_deleted work_observed preemption_called_off""",
)
