"""A cluster's gang, as a PodGroup of Volcano's."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence

from roost.config.kuberay.templates import requests_of, template_of
from roost.config.kuberay.volcano import PRIORITY_LABEL, QUEUE_LABEL, SCHEDULER, Owner
from roost.core.errors import InvalidInput
from roost.core.gang import gang_of
from roost.core.quantities import format_units
from roost.core.spec import ClusterSpec
from roost_autoscaler.providers.interface import ProviderError
from roost_autoscaler.providers.kubernetes import names, status
from roost_autoscaler.providers.kubernetes.api import POD_GROUPS, Api
from roost_autoscaler.providers.kubernetes.names import Json

GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
TASK_ANNOTATION = "volcano.sh/task-spec"
# Each of the owner's labels that sets a field of the PodGroup's spec.
_FIELDS = {QUEUE_LABEL: "queue", PRIORITY_LABEL: "priorityClassName"}
_CONDITION_AGAIN_S = 2.0


def join(pod: Json, owner: Owner, group: str) -> None:
    pod["metadata"]["labels"] |= owner.labels
    pod["metadata"]["annotations"] |= {
        GROUP_ANNOTATION: names.pod_group_name(owner.name),
        TASK_ANNOTATION: group,
    }
    pod["spec"]["schedulerName"] = SCHEDULER
    if priority_class := owner.labels.get(PRIORITY_LABEL):
        pod["spec"].setdefault("priorityClassName", priority_class)


def members(pods: Sequence[Json], owner: Owner) -> list[Json]:
    name = names.pod_group_name(owner.name)
    return [
        pod
        for pod in pods
        if names.annotation(pod, GROUP_ANNOTATION) == name
        and pod["spec"].get("schedulerName") == SCHEDULER
        and not (status.is_terminating(pod) or status.is_finished(pod))
    ]


def head_among(pods: Sequence[Json], owner: Owner) -> Json | None:
    heads = (p for p in members(pods, owner) if names.label(p, names.ROLE_LABEL) == names.HEAD)
    return next(heads, None)


def pod_group_spec(spec: ClusterSpec, owner: Owner, head: Json | None) -> Json:
    """`head` is the head's pod, if that is a member. Roost runs no submitter, so none counts."""
    try:
        requests = {each.name: requests_of(template_of(each)) for each in spec.node_types}
    except InvalidInput as error:
        raise ProviderError(str(error)) from None
    if head:
        requests[spec.head_type] = requests_of(head)
    gang = gang_of(spec, requests, with_head=head is not None)
    amounts = {
        # Quantities go as text, since the CRD takes no fractions as numbers.
        "minResources": {name: format_units(units) for name, units in gang.min_resources.items()},
        "minTaskMember": {name: count for name, count in gang.reserved.pods.items() if count},
    }
    return {
        "minMember": gang.min_member,
        # The server turns a map that an apply empties into a null, and then refuses that.
        **{field: entries for field, entries in amounts.items() if entries},
        **{_FIELDS[key]: value for key, value in owner.labels.items()},
    }


def shortfall(minimums: dict[str, int], pods: Sequence[Json]) -> str:
    """Which groups keep a gang of these pods waiting. Empty once it is met."""

    def lacking(have: list[Json]) -> Counter[str]:
        return Counter(minimums) - Counter(names.annotation(pod, TASK_ANNOTATION) for pod in have)

    placed = [pod for pod in pods if status.is_bound(pod)]
    # Volcano binds none until it can bind all, but marks those that it has found room for.
    with_room = [
        pod
        for pod in pods
        if status.condition(pod, "PodScheduled", "False").get("reason") == "Schedulable"
    ]
    short = lacking(placed + with_room) or lacking(placed)
    return ", ".join(
        f"{n} of the {minimums[name]} pods of group {name}" for name, n in short.items()
    )


class PodGroup:
    """Keeps the PodGroup of one cluster, and never touches that of another."""

    def __init__(self, api: Api, cluster_id: str) -> None:
        self._api, self._tag = api, names.label_value(cluster_id)
        self._name = ""
        self._minimums: dict[str, int] = {}
        self._condition, self._condition_at_s = "", float("-inf")

    async def keep(self, owner: Owner, metadata: Json, spec: Json, dry_run: bool = False) -> None:
        name = names.pod_group_name(owner.name)
        if (found := await self._api.get(POD_GROUPS, name)) and not self._is_ours(found):
            raise ProviderError(
                f"PodGroup {name} belongs to another cluster: change metadata.name, or if that "
                f"cluster is over, run `kubectl delete podgroup {name}`"
            )
        body = {
            "apiVersion": POD_GROUPS.api_version,
            "kind": "PodGroup",
            "metadata": metadata | {"annotations": owner.annotations},
            "spec": spec,
        }
        await self._api.apply(POD_GROUPS, body, dry_run)
        if not dry_run:
            if self._name != name:
                await self.remove()
            self._name, self._minimums = name, spec.get("minTaskMember", {})

    async def remove(self, name: str = "") -> None:
        """That one, or else the one that was kept last."""
        name = name or self._name
        if name and (found := await self._api.get(POD_GROUPS, name)) and self._is_ours(found):
            await self._api.delete(POD_GROUPS, name, found["metadata"]["uid"])
        self._name, self._minimums = "", {}

    async def wait(self, pods: Sequence[Json]) -> str:
        """Why the gang of these pods is not met, or nothing if it is."""
        if not (short := shortfall(self._minimums, pods)):
            return ""
        if time.monotonic() > self._condition_at_s + _CONDITION_AGAIN_S:
            self._condition_at_s = time.monotonic()
            with contextlib.suppress(ProviderError):
                found = await self._api.get(POD_GROUPS, self._name) or {}
                self._condition = status.words_of(status.condition(found, "Unschedulable", "True"))
        says = f". Volcano says {self._condition}" if self._condition else ""
        return f"its gang, PodGroup {self._name}, lacks {short}{says}"

    def _is_ours(self, pod_group: Json) -> bool:
        return names.label(pod_group, names.CLUSTER_LABEL) == self._tag
