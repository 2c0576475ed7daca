"""Events in words, for people. Code, arguments and environments are left out."""

import shlex
from collections.abc import Iterable
from functools import cache

from roost.core.model.phrases import listed
from roost.core.model.quantities import format_amounts
from roost.core.model.shapes import Shape
from roost.internal.events_pb2 import Event
from roost.v1 import control_plane_pb2 as v1

MAX_NAME_CHARS = 40


def default_job_name(command: Iterable[str]) -> str:
    """An export knows a job's command line by this, and leaves it out."""
    return shlex.join(command)[:MAX_NAME_CHARS]


def subject_of(event: Event) -> str:
    kind = event.WhichOneof("kind")
    return str(getattr(getattr(event, kind), key)) if kind and (key := _subject_key(kind)) else ""


@cache
def _subject_key(kind: str) -> str:
    body = getattr(Event(), kind)
    keys = ("id", "group_id", "node_type", "job_id", "name")
    return next((key for key in keys if hasattr(body, key)), "")


def describe(event: Event) -> v1.Event:
    kind = event.WhichOneof("kind") or "unknown"
    particulars = _particulars(event) or getattr(getattr(event, kind, None), "detail", "")
    description = ": ".join(filter(None, [kind.replace("_", " "), particulars]))
    return v1.Event(kind=kind, subject=subject_of(event), description=description)


def _particulars(event: Event) -> str:
    match event.WhichOneof("kind"):
        case "spec_applied":
            return ", ".join(node_type.name for node_type in event.spec_applied.node_types)
        case "autoscaler_changed":
            return "up" if event.autoscaler_changed.up else "down"
        case "node_joined":
            node = event.node_joined
            offered = format_amounts(sorted(node.resources.items()))
            return f"{node.instance_id or node.node_type} {offered}".strip()
        case "node_use_changed":
            return "needed" if event.node_use_changed.pinned else "not needed"
        case "job_started":
            return event.job_started.name
        case "job_ended":
            return f"{event.job_ended.state} {event.job_ended.detail}".strip()
        case "floor_set":
            shapes = event.floor_set.shapes
            return ", ".join(f"{s.count} x {Shape.from_proto(s.shape)}" for s in shapes) or "none"
        case "backlog_changed":
            return f"{event.backlog_changed.wanted} x {event.backlog_changed.name}"
        case "backlog_ended":
            return event.backlog_ended.refusal
        case "reason_changed":
            reasons = event.reason_changed.reasons
            return " ".join(f"{r.code}. {r.detail}" for r in reasons) or "no longer waits"
        case "actor_created":
            return f"{event.actor_created.class_name} {Shape.from_proto(event.actor_created.shape)}"
        case "group_created":
            return f"{len(event.group_created.bundles)} bundles, {event.group_created.strategy}"
        case "group_placed":
            return ", ".join(dict.fromkeys(b.node_id for b in event.group_placed.bundles))
        case "bundle_freed":
            return f"bundle {event.bundle_freed.index}"
        case "lease_granted":
            return f"to {event.lease_granted.demand_id} on {event.lease_granted.node_id}"
        case "lease_lent":
            return "blocked" if event.lease_lent.lent else "resumed"
        case "lease_preparing":
            return "its environment is " + (
                "building" if event.lease_preparing.preparing else "built"
            )
        case "lease_blocked":
            awaited = event.lease_blocked.awaited
            names = [*awaited.demand_ids, *(f"lease {id}" for id in awaited.lease_ids)]
            return f"on {listed(names)}" if names else "no longer"
        case "hold_started":
            node_ids = dict.fromkeys(place.node_id for place in event.hold_started.places)
            return ", ".join(node_ids) or "under its job's cap"
        case "actor_adopted":
            return f"by {event.actor_adopted.home_id}"
        case "instance_launched":
            return event.instance_launched.node_type
        case "launches_deferred":
            return ", ".join(event.launches_deferred.group_ids) or "none"
        case "type_backed_off":
            return event.type_backed_off.error
    return ""
