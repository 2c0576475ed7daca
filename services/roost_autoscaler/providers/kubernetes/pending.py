"""Pods that have yet to start: what holds each up, and when to give up on it."""

import time
from collections import defaultdict
from collections.abc import Mapping

import structlog

from roost.core.autoscale.reconcile import Presence, Sighting
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes.api import EVENTS, KubernetesApi
from roost_autoscaler.providers.kubernetes.names import Json
from roost_autoscaler.providers.kubernetes.status import condition, is_bound, pull_trouble, words_of

EVENTS_AGAIN_S = 5.0
# Some releases of Volcano give the second to a pod that its queue has no room for.
_NO_ROOM = ("Unschedulable", "Undetermined")
# From the Cluster Autoscaler and from Karpenter.
_ADDING_A_NODE = ("TriggeredScaleUp", "Nominated")
_ADDING_NO_NODE = ("NotTriggerScaleUp", "FailedScaleUp")

log = structlog.get_logger()


class PendingPods:
    """Time is by our own clock, which need not agree with the API server's."""

    def __init__(self, api: KubernetesApi) -> None:
        self._api = api
        # By uid: when a pod was first seen with no gang to wait for.
        self._since_s: dict[str, float] = {}
        self._events: dict[str, list[Json]] = {}
        self._events_at_s, self._events_error = float("-inf"), ""
        # When a node was last known to be on its way for any of the pods.
        self._growing_at_s = float("-inf")

    async def sightings(
        self, pods: Mapping[str, Json], gang_wait: str, patience_s: float
    ) -> dict[str, Sighting]:
        """`gang_wait` says why their gang is not met. Until it is, no scheduler may place them."""
        now_s = time.monotonic()
        free = {id: p["metadata"]["uid"] for id, p in pods.items() if is_bound(p) or not gang_wait}
        self._since_s = {uid: self._since_s.get(uid, now_s) for uid in free.values()}
        overdue = {
            uid: s + patience_s for uid, s in self._since_s.items() if s + patience_s <= now_s
        }
        # No pod is given up on by events that were read before its patience ran out.
        if overdue and self._events_at_s < max(*overdue.values(), now_s - EVENTS_AGAIN_S):
            await self._read_events(set(free.values()))
        verdicts = (
            _verdict(self._events.get(uid, []))
            for id, uid in free.items()
            if not is_bound(pods[id])
        )
        if any(verdict.get("reason") in _ADDING_A_NODE for verdict in verdicts):
            self._growing_at_s = now_s
        # Once that node is there, the scheduler needs a moment to place the other pods.
        growing = now_s <= self._growing_at_s + patience_s
        return {
            id: _sighting(pod, free[id] in overdue, self._events.get(free[id], []), growing)
            if id in free
            else Sighting(Presence.UP, _joined(gang_wait, words_of(_refusal(pod))))
            for id, pod in pods.items()
        }

    async def _read_events(self, uids: set[str]) -> None:
        """Events only add to what a pod's status says, so the cluster can do without them."""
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
    """`growing` says that a node is being added for some pod of the cluster."""
    if is_bound(pod):
        # Such as a volume that will not mount. The launch's deadline bounds the wait.
        trouble = [e for e in events if e.get("type") == "Warning" and not _is_scheduling(e)]
        return Sighting(Presence.UP, pull_trouble(pod) or words_of(trouble[-1] if trouble else {}))
    if not (refusal := _refusal(pod)):
        scheduler = pod["spec"].get("schedulerName")
        unseen = f"scheduler {scheduler} has not looked at its pod: see that it runs"
        return Sighting(Presence.UP, unseen if overdue else "")
    verdict = _verdict(events)
    hope = (
        not overdue
        or refusal.get("reason") not in _NO_ROOM
        or verdict.get("reason") in _ADDING_A_NODE
        # The Cluster Autoscaler gives no event to a pod that fits a node which is on its way.
        or (growing and not verdict)
        # The scheduler is preempting others to make room.
        or pod["status"].get("nominatedNodeName")
    )
    words = _joined(words_of(refusal), words_of(verdict))
    return Sighting(Presence.UP if hope else Presence.EXITED, words)


def _verdict(events: list[Json]) -> Json:
    """A node autoscaler's last event about a pod. Empty if it has given none."""
    return next((event for event in reversed(events) if _is_node_autoscalers(event)), {})


def _refusal(pod: Json) -> Json:
    return condition(pod, "PodScheduled", "False")


def _is_scheduling(event: Json) -> bool:
    return event.get("reason") in ("FailedScheduling", *_ADDING_NO_NODE)


def _is_node_autoscalers(event: Json) -> bool:
    by_karpenter = (event.get("source") or {}).get("component") == "karpenter"
    known = event.get("reason") in (*_ADDING_A_NODE, *_ADDING_NO_NODE)
    return known or (by_karpenter and _is_scheduling(event))


def _joined(*sentences: str) -> str:
    return ". ".join(filter(None, sentences))
