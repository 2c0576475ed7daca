"""Explains why each pending pod has not started, and decides when its launch has failed.

The provider asks on every poll. Besides the pods' status, this reads the namespace's events, to
learn whether a node autoscaler is adding a Kubernetes node.
"""

import time
from collections import defaultdict
from collections.abc import Mapping

import structlog

from roost.core.autoscale.reconcile import Presence, Sighting
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes.api import EVENTS, KubernetesApi
from roost_autoscaler.providers.kubernetes.names import Json
from roost_autoscaler.providers.kubernetes.status import (
    condition,
    describe,
    is_bound,
    retried_failure,
)

EVENTS_AGAIN_S = 5.0
# Some releases of Volcano give "Undetermined" to a pod for which its queue has no capacity.
_NO_CAPACITY = ("Unschedulable", "Undetermined")
# The reasons in events from the Cluster Autoscaler and from Karpenter.
_ADDING_A_NODE = ("TriggeredScaleUp", "Nominated")
_ADDING_NO_NODE = ("NotTriggerScaleUp", "FailedScaleUp")

log = structlog.get_logger()


class PendingPods:
    """Tracks how long each pod has been pending, by our own clock and not the API server's."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        # By uid: when a pod was first seen with no gang to wait for.
        self._since_s: dict[str, float] = {}
        self._events: dict[str, list[Json]] = {}
        self._events_at_s, self._events_error = float("-inf"), ""
        # When a node was last known to be on its way for any of the pods.
        self._growing_at_s = float("-inf")

    async def sightings(
        self, pods: Mapping[str, Json], gang_wait: str, timeout_s: float
    ) -> dict[str, Sighting]:
        """Return a sighting for each pending pod, by instance id.

        `gang_wait` says why the pods' gang is not met, or is empty. No scheduler may place them
        until it is met, so their timeout does not run until then.
        """
        now_s = time.monotonic()
        # The uids, by instance id, of the pods that do not wait for their gang.
        ungated = {
            id: pod["metadata"]["uid"] for id, pod in pods.items() if is_bound(pod) or not gang_wait
        }
        self._since_s = {uid: self._since_s.get(uid, now_s) for uid in ungated.values()}
        deadlines = {uid: since_s + timeout_s for uid, since_s in self._since_s.items()}
        overdue = {uid: at_s for uid, at_s in deadlines.items() if at_s <= now_s}
        # A launch never fails on the strength of events that were read before its timeout.
        if overdue and self._events_at_s < max(*overdue.values(), now_s - EVENTS_AGAIN_S):
            await self._read_events(set(ungated.values()))
        for id, uid in ungated.items():
            event = _autoscaler_event(self._events.get(uid, []))
            if not is_bound(pods[id]) and event.get("reason") in _ADDING_A_NODE:
                self._growing_at_s = now_s
        # Once that node is there, the scheduler needs a moment to place the other pods.
        growing = now_s <= self._growing_at_s + timeout_s
        found = {}
        for id, pod in pods.items():
            if id in ungated:
                uid = ungated[id]
                found[id] = _sighting(pod, uid in overdue, self._events.get(uid, []), growing)
            else:
                found[id] = Sighting(Presence.UP, _joined(gang_wait, describe(_not_scheduled(pod))))
        return found

    async def _read_events(self, uids: set[str]) -> None:
        """Read these pods' events. A failure is only logged, as events just add to the status."""
        self._events_at_s = time.monotonic()
        try:
            events, _ = await self._api.list_all(EVENTS, fieldSelector="involvedObject.kind=Pod")
        except ProviderError as error:
            if str(error) != self._events_error:
                log.warning("cannot tell whether nodes are being added", error=str(error))
            self._events_error = str(error)
            return
        self._events = defaultdict(list)
        for event in sorted(
            events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or ""
        ):
            if (uid := event["involvedObject"].get("uid")) in uids:
                self._events[uid].append(event)


def _sighting(pod: Json, overdue: bool, events: list[Json], growing: bool) -> Sighting:
    """Return the sighting of one pending pod, which is EXITED if it should be given up.

    `growing` says that a Kubernetes node is being added for some pod of the cluster.
    """
    if is_bound(pod):
        # A warning may be about a volume that will not mount. The launch's timeout bounds the wait.
        warnings = [e for e in events if e.get("type") == "Warning" and not _is_scheduling(e)]
        return Sighting(
            Presence.UP, retried_failure(pod) or describe(warnings[-1] if warnings else {})
        )
    if not (not_scheduled := _not_scheduled(pod)):
        scheduler = pod["spec"].get("schedulerName")
        unseen = f"scheduler {scheduler} has not looked at its pod: see that it runs"
        return Sighting(Presence.UP, unseen if overdue else "")
    event_of_autoscaler = _autoscaler_event(events)
    may_yet_start = (
        not overdue
        or not_scheduled.get("reason") not in _NO_CAPACITY
        or event_of_autoscaler.get("reason") in _ADDING_A_NODE
        # The Cluster Autoscaler gives no event to a pod that fits a node which is on its way.
        or (growing and not event_of_autoscaler)
        # The scheduler is preempting other pods for this one.
        or pod["status"].get("nominatedNodeName")
    )
    detail = _joined(describe(not_scheduled), describe(event_of_autoscaler))
    return Sighting(Presence.UP if may_yet_start else Presence.EXITED, detail)


def _autoscaler_event(events: list[Json]) -> Json:
    """Return a node autoscaler's last event about a pod, or {} if there is none."""
    return next((event for event in reversed(events) if _is_from_node_autoscaler(event)), {})


def _not_scheduled(pod: Json) -> Json:
    """Return the condition that says why a pod is not scheduled, or {} if there is none."""
    return condition(pod, "PodScheduled", "False")


def _is_scheduling(event: Json) -> bool:
    return event.get("reason") in ("FailedScheduling", *_ADDING_NO_NODE)


def _is_from_node_autoscaler(event: Json) -> bool:
    by_karpenter = (event.get("source") or {}).get("component") == "karpenter"
    known = event.get("reason") in (*_ADDING_A_NODE, *_ADDING_NO_NODE)
    return known or (by_karpenter and _is_scheduling(event))


def _joined(*sentences: str) -> str:
    return ". ".join(filter(None, sentences))
