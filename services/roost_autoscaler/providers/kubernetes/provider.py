"""Nodes as pods, each made from its group's template."""

import base64
import contextlib
import time
from collections import Counter
from collections.abc import Collection
from http import HTTPStatus

from roost.config.kuberay.volcano import GROUP_ANNOTATION, Owner, owner_of
from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import TOKEN
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, invite
from roost_autoscaler.providers.kubernetes import credentials, names, status, volcano
from roost_autoscaler.providers.kubernetes.api import (
    PODS,
    SECRETS,
    KubernetesApi,
    KubernetesError,
    ObjectKind,
)
from roost_autoscaler.providers.kubernetes.names import Json
from roost_autoscaler.providers.kubernetes.options import OWNER_VARIABLE, Options, read_options
from roost_autoscaler.providers.kubernetes.pending import PendingPods
from roost_autoscaler.providers.kubernetes.pod import build_pod, metadata_of
from roost_autoscaler.providers.kubernetes.watch import PodWatch

# A node is drained before it is terminated, so this is only for its sidecars.
STOP_GRACE_S = 5
# Past the end of its grace. It is timed from when the pod is first seen terminating, as the dates
# in the pod are by another machine's clock, and either clock may be set.
STUCK_AFTER_S = 120
_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
# There is no head yet to give a real one.
_TRIAL_INVITATION = JoinConfig("head:1", {TOKEN.file: b"trial"})
_TRIAL_ID = "trial-0"


class KubernetesProvider(Provider):
    """A pod's name follows from its instance's id, so the API refuses a second launch."""

    # It answers from a watch.
    poll_s = 0.25

    def __init__(self, site: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(site, spec)
        self._api = KubernetesApi(site, str(self.settings.get("namespace") or ""))
        selector = f"{names.CLUSTER_LABEL}={names.label_value(site.cluster_id)}"
        self._watch = PodWatch(self._api, selector, self._on_deleted)
        self._pending = PendingPods(self._api)
        self._pod_group = volcano.PodGroup(self._api, site.cluster_id)
        self._options = Options()
        # The pods that the PodGroup leaves out. None until `reserve` has kept one.
        self._outsiders: Counter[str] | None = None
        # An eviction deletes its pod, whose last words stay listed until they have been read.
        self._evicted: dict[str, Sighting] = {}
        self._evictions_told: set[str] = set()
        # By uid: when a pod was first seen terminating.
        self._terminating_since_s: dict[str, float] = {}

    async def instances(self) -> dict[str, Sighting]:
        pods = await self._watch.pods()
        self._terminating_since_s = {
            pod["metadata"]["uid"]: self._first_seen_terminating_s(pod)
            for pod in pods
            if status.is_terminating(pod)
        }
        workers = {id: pod for pod in pods if (id := names.instance_of(pod, self.site.cluster_id))}
        found = self._evicted | {id: _sighting(pod) for id, pod in workers.items()}
        self._evictions_told = {id for id, seen in found.items() if seen.evicted}
        pending = {
            id: pod
            for id, pod in workers.items()
            if status.is_pending(pod) and found[id].presence is Presence.UP
        }
        gang_wait = await self._gang_wait(pods)
        return found | await self._pending.sightings(pending, gang_wait, self._options.patience_s)

    async def launch(self, launch: LaunchRequest) -> None:
        body = self._pod(launch, await invite(self.site.state_dir))
        try:
            pod = await self._api.create(PODS, body)
        except KubernetesError as refusal:
            # A full quota refuses a pod before the API sees that it is already there.
            maybe_there = refusal.http_status == HTTPStatus.CONFLICT or refusal.over_quota
            if not (maybe_there and (found := await self._find(launch.instance_id))):
                raise
            pod = found
        self._watch.expect(pod)

    async def terminate(self, instance_id: str) -> None:
        if instance_id in self._evictions_told:
            self._evicted.pop(instance_id, None)
        name = names.pod_name(self.site.cluster_id, instance_id)
        if (pod := await self._find(instance_id)) is None:
            self._watch.forget(name)
        elif status.is_terminating(pod):
            _refuse_if_stuck(pod, time.monotonic() - self._first_seen_terminating_s(pod))
        else:
            await self._api.delete(
                PODS, name, pod["metadata"]["uid"], gracePeriodSeconds=STOP_GRACE_S
            )

    async def check(self, needed: Collection[str] = ()) -> None:
        await self._watch.pods()
        # A pod that could be made but not deleted would leak.
        await self._find(_TRIAL_ID)
        await self._api.delete(
            PODS, names.pod_name(self.site.cluster_id, _TRIAL_ID), dryRun=["All"]
        )
        await self._read_options()
        await self._keep_secret(_TRIAL_INVITATION, dry_run=True)
        await self._keep_pod_group(dry_run=True)
        await self._try_templates(needed)

    async def reserve(self) -> None:
        credentials.pin(self.site, await self._api.context())
        await self._read_options()
        await self._keep_pod_group()
        if not self._options.secret:
            await self._keep_secret(await invite(self.site.state_dir))

    async def release(self) -> None:
        if owner := self._owner:
            await self._pod_group.remove(names.pod_group_name(owner.name))
        if not read_options().secret:
            await self._api.delete(SECRETS, names.secret_name(self.site.cluster_id))
        credentials.unpin(self.site)

    async def close(self) -> None:
        await self._watch.close()
        await self._api.close()

    @property
    def _owner(self) -> Owner | None:
        return owner_of(self.spec)

    def _pod(self, launch: LaunchRequest, invitation: JoinConfig) -> Json:
        pod = build_pod(launch, self.site.cluster_id, invitation, self._options)
        if owner := self._owner:
            volcano.join(pod, owner, launch.node_type.name)
        return pod

    async def _find(self, instance_id: str) -> Json | None:
        pod = await self._api.get(PODS, names.pod_name(self.site.cluster_id, instance_id))
        return pod if pod and names.instance_of(pod, self.site.cluster_id) else None

    def _first_seen_terminating_s(self, pod: Json) -> float:
        return self._terminating_since_s.setdefault(pod["metadata"]["uid"], time.monotonic())

    def _on_deleted(self, pod: Json) -> None:
        id, words = names.instance_of(pod, self.site.cluster_id), status.disruption(pod)
        if id and words and id not in self._evictions_told:
            self._evicted[id] = Sighting(Presence.EXITED, words, evicted=True)

    async def _read_options(self) -> None:
        options = read_options()
        if (owner := options.owner) and not owner["uid"]:
            kind, name = owner["kind"], owner["name"]
            if not (found := await self._api.get(ObjectKind(f"{kind.lower()}s"), name)):
                raise ProviderError(
                    f"{OWNER_VARIABLE} names {kind} {name}, which is not in the pods' namespace: "
                    "create it there, or unset the variable"
                )
            owner["uid"] = found["metadata"]["uid"]
        self._options = options

    async def _keep_secret(self, invitation: JoinConfig, dry_run: bool = False) -> None:
        if self._options.secret:
            return
        cluster_id = self.site.cluster_id
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata_of(names.secret_name(cluster_id), cluster_id, self._options),
            "data": {
                file: base64.b64encode(data).decode() for file, data in invitation.secrets.items()
            },
        }
        await self._api.apply(SECRETS, secret, dry_run)

    async def _keep_pod_group(self, dry_run: bool = False) -> None:
        if (owner := self._owner) is None:
            await self._pod_group.remove()
            return
        pods = await self._watch.pods()
        self._outsiders = None if dry_run else volcano.outsiders(self.spec, pods, owner)
        metadata = metadata_of(
            names.pod_group_name(owner.name), self.site.cluster_id, self._options
        )
        spec = volcano.pod_group_spec(self.spec, pods, owner)
        await self._pod_group.keep(owner, metadata, spec, dry_run)

    async def _gang_wait(self, pods: list[Json]) -> str:
        if self._outsiders is None or (owner := self._owner) is None:
            return ""
        if self._outsiders != volcano.outsiders(self.spec, pods, owner):
            # The next `reserve` tries again, and reports the error.
            with contextlib.suppress(ProviderError):
                await self._keep_pod_group()
        return await self._pod_group.wait(volcano.members(pods, owner))

    async def _try_templates(self, needed: Collection[str]) -> None:
        """A refusal that may pass stops nothing while another group can start, unless needed."""
        types = [each for each in self.spec.node_types if self.spec.bounds[each.name].maximum]
        refusals = []
        for node_type in types:
            pod = self._pod(LaunchRequest(_TRIAL_ID, node_type, _TRIAL_ID), _TRIAL_INVITATION)
            # There is no PodGroup yet, and Volcano's webhook may refuse a pod that names one.
            pod["metadata"]["annotations"].pop(GROUP_ANNOTATION, None)
            try:
                await self._api.create(PODS, pod, dry_run=True)
            except KubernetesError as refusal:
                error = ProviderError(f"group {node_type.name}: {refusal}")
                if refusal.over_quota:
                    continue
                if refusal.http_status in _INVALID or node_type.name in needed:
                    raise error from None
                refusals.append(error)
        if refusals and len(refusals) == len(types):
            raise refusals[0]


def _sighting(pod: Json) -> Sighting:
    if words := status.failure(pod):
        return Sighting(Presence.EXITED, words, evicted=bool(status.disruption(pod)))
    return Sighting(Presence.UP)


def _refuse_if_stuck(pod: Json, terminating_s: float) -> None:
    """It keeps its place under maxReplicas, and work that needs the place should say why."""
    metadata = pod["metadata"]
    if terminating_s < (metadata.get("deletionGracePeriodSeconds") or 0) + STUCK_AFTER_S:
        return
    name, where = metadata["name"], f"-n {metadata['namespace']}"
    if finalizers := ", ".join(metadata.get("finalizers") or ()):
        fix = f"see to what owns its finalizers ({finalizers}), or remove them"
    else:
        fix = (
            f"bring back its node {pod['spec'].get('nodeName')}, or if that is gone for good, run "
            f"`kubectl delete pod {name} {where} --force`"
        )
    raise ProviderError(f"pod {name} is stuck terminating: {fix}")
