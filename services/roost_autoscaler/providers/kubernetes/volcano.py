"""Keeps a cluster's gang as a Volcano PodGroup, and says why the gang's pods are waiting."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence

from roost.config.kuberay.templates import requests_of, template_of
from roost.config.kuberay.volcano import (
    GROUP_ANNOTATION,
    PRIORITY_LABEL,
    QUEUE_LABEL,
    SCHEDULER,
    GangMetadata,
)
from roost.core.model.errors import InvalidInput
from roost.core.model.gang import gang_of
from roost.core.model.quantities import format_units
from roost.core.model.spec import ClusterSpec
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes import names, status
from roost_autoscaler.providers.kubernetes.api import POD_GROUPS, KubernetesApi
from roost_autoscaler.providers.kubernetes.names import Json

TASK_ANNOTATION = "volcano.sh/task-spec"
# The labels of the gang that set a field of the PodGroup's spec, and those fields.
_FIELDS = {QUEUE_LABEL: "queue", PRIORITY_LABEL: "priorityClassName"}
_STATUS_REFRESH_S = 2.0


def join(pod: Json, gang: GangMetadata, group: str) -> None:
    """Change a pod in place to make it a member of the gang, as a task of its `group`."""
    pod["metadata"]["labels"] |= gang.labels
    pod["metadata"]["annotations"] |= {
        GROUP_ANNOTATION: names.pod_group_name(gang.name),
        TASK_ANNOTATION: group,
    }
    pod["spec"]["schedulerName"] = SCHEDULER
    if priority_class := gang.labels.get(PRIORITY_LABEL):
        pod["spec"].setdefault("priorityClassName", priority_class)


def members(pods: Sequence[Json], gang: GangMetadata) -> list[Json]:
    """Return the live pods that belong to the gang."""
    return [pod for pod in pods if _is_live(pod) and _has_joined(pod, gang)]


def non_members(spec: ClusterSpec, pods: Sequence[Json], gang: GangMetadata) -> Counter[str]:
    """Count, by node type, the pods that the gang leaves out.

    Those are a head that is not a member, and workers from before there was a gang.
    """
    types = {names.label_value(name): name for name in spec.types}
    groups = (
        names.label(pod, names.GROUP_LABEL)
        for pod in pods
        if _is_live(pod) and not _has_joined(pod, gang)
    )
    found = Counter(types[group] for group in groups if group in types)
    if _head_among(pods, gang) is None:
        found[spec.head_type] += 1
    return found


def _is_live(pod: Json) -> bool:
    return not (status.is_terminating(pod) or status.is_finished(pod))


def _has_joined(pod: Json, gang: GangMetadata) -> bool:
    named = names.annotation(pod, GROUP_ANNOTATION) == names.pod_group_name(gang.name)
    return named and pod["spec"].get("schedulerName") == SCHEDULER


def _head_among(pods: Sequence[Json], gang: GangMetadata) -> Json | None:
    heads = (p for p in members(pods, gang) if names.label(p, names.ROLE_LABEL) == names.HEAD)
    return next(heads, None)


def pod_group_spec(spec: ClusterSpec, pods: Sequence[Json], gang: GangMetadata) -> Json:
    """Return the PodGroup's spec. Roost runs no submitter pod, so none is counted."""
    try:
        requests = {each.name: requests_of(template_of(each)) for each in spec.node_types}
    except InvalidInput as error:
        raise ProviderError(str(error)) from None
    if head := _head_among(pods, gang):
        requests[spec.head_type] = requests_of(head)
    size = gang_of(spec, requests, outside=non_members(spec, pods, gang))
    amounts = {
        # Quantities go as text, since the CRD takes no fractions as numbers.
        "minResources": {name: format_units(units) for name, units in size.min_resources.items()},
        "minTaskMember": {name: count for name, count in size.reserved.pods.items() if count},
    }
    return {
        "minMember": size.min_member,
        # The server turns a map that an apply empties into a null, and then refuses that.
        **{field: entries for field, entries in amounts.items() if entries},
        **{_FIELDS[key]: value for key, value in gang.labels.items()},
    }


def shortfall(minimums: dict[str, int], pods: Sequence[Json]) -> str:
    """Describe how many pods each group of the gang still lacks, or return "" once it is met."""

    def lacking(have: list[Json]) -> Counter[str]:
        return Counter(minimums) - Counter(names.annotation(pod, TASK_ANNOTATION) for pod in have)

    placed = [pod for pod in pods if status.is_bound(pod)]
    # Volcano binds no pod until it can bind all, but marks those that it has found a node for.
    schedulable = [
        pod
        for pod in pods
        if status.condition(pod, "PodScheduled", "False").get("reason") == "Schedulable"
    ]
    short = lacking(placed + schedulable) or lacking(placed)
    return ", ".join(
        f"{n} of the {minimums[name]} pods of group {name}" for name, n in short.items()
    )


class PodGroup:
    """Keeps the PodGroup of one cluster, and never touches that of another."""

    def __init__(self, api: KubernetesApi, cluster_id: str) -> None:
        self._api, self._tag = api, names.label_value(cluster_id)
        self._name = ""
        self._minimums: dict[str, int] = {}
        self._opinion, self._opinion_at_s = "", float("-inf")

    async def apply(
        self, gang: GangMetadata, metadata: Json, spec: Json, dry_run: bool = False
    ) -> None:
        """Create or update the PodGroup, and remove an earlier one that had another name."""
        name = names.pod_group_name(gang.name)
        if (found := await self._api.get(POD_GROUPS, name)) and not self._is_ours(found):
            raise ProviderError(
                f"PodGroup {name} belongs to another cluster: change metadata.name, or if that "
                f"cluster is over, run `kubectl delete podgroup {name}`"
            )
        body = {
            "apiVersion": POD_GROUPS.api_version,
            "kind": "PodGroup",
            "metadata": metadata | {"annotations": gang.annotations},
            "spec": spec,
        }
        await self._api.apply(POD_GROUPS, body, dry_run)
        if not dry_run:
            if self._name != name:
                await self.remove()
            self._name, self._minimums = name, spec.get("minTaskMember", {})

    async def remove(self, name: str = "") -> None:
        """Delete the named PodGroup, or else the one that was applied last, if it is ours."""
        name = name or self._name
        if name and (found := await self._api.get(POD_GROUPS, name)) and self._is_ours(found):
            await self._api.delete(POD_GROUPS, name, found["metadata"]["uid"])
        self._name, self._minimums = "", {}

    async def why_waiting(self, pods: Sequence[Json]) -> str:
        """Return why the gang of these pods is not met, or "" if it is."""
        if not (short := shortfall(self._minimums, pods)):
            return ""
        if time.monotonic() > self._opinion_at_s + _STATUS_REFRESH_S:
            self._opinion_at_s = time.monotonic()
            with contextlib.suppress(ProviderError):
                self._opinion = _opinion(await self._api.get(POD_GROUPS, self._name) or {})
        suffix = f". {self._opinion}" if self._opinion else ""
        return f"its gang, PodGroup {self._name}, lacks {short}{suffix}"

    def _is_ours(self, pod_group: Json) -> bool:
        return names.label(pod_group, names.CLUSTER_LABEL) == self._tag


def _opinion(pod_group: Json) -> str:
    if refusal := status.condition(pod_group, "Unschedulable", "True"):
        return f"Volcano says {status.describe(refusal)}"
    if not pod_group or pod_group.get("status", {}).get("conditions"):
        return ""
    # Volcano skips a PodGroup whose queue it does not know, and writes no condition.
    queue = pod_group["spec"].get("queue", "default")
    return f"Volcano has not looked at it yet: see that it runs, and has the queue {queue}"
