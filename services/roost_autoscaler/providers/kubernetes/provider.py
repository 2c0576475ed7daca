"""Launches, lists and deletes the worker pods of one cluster, and keeps its Secret and PodGroup."""

import base64
import contextlib
import time
from collections import Counter
from collections.abc import Collection
from http import HTTPStatus

from roost.config.kuberay.protection import require_protection
from roost.config.kuberay.volcano import GROUP_ANNOTATION, GangMetadata, gang_metadata_of
from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import ClusterSpec
from roost.rpc.tls import Tls
from roost.state_dir.folder import TOKEN
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, load_join_config
from roost_autoscaler.providers.kubernetes import credentials, names, schedulers, status, volcano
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

# A node is drained before it is terminated, so this grace period is only for its sidecars.
STOP_GRACE_S = 5
# A terminating pod counts as stuck this long after its grace period. The time runs from when the
# pod is first seen terminating, as the pod's own dates are by another machine's clock, and either
# clock may be changed.
STUCK_AFTER_S = 120
_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
# A placeholder for dry runs, as a cluster that is only being checked has no head yet.
_TRIAL_JOIN_CONFIG = JoinConfig("head:1", {TOKEN.file: b"trial"})
_TRIAL_ID = "trial-0"


class KubernetesProvider(Provider):
    """Runs instances as pods. A pod is named after its instance, so a launch is idempotent."""

    # Polls are cheap, as `instances` answers from a watch.
    poll_s = 0.25

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(context, spec)
        self._api = KubernetesApi(context, str(self.settings.get("namespace") or ""))
        selector = f"{names.CLUSTER_LABEL}={names.label_value(context.cluster_id)}"
        self._watch = PodWatch(self._api, selector, self._on_deleted)
        self._pending = PendingPods(self._api)
        self._pod_group = volcano.PodGroup(self._api, context.cluster_id)
        self._options = Options()
        # A reference to the Secret that `reserve` has made. It owns pods that have no other owner.
        self._own_secret: Json | None = None
        # The pods that the PodGroup leaves out, by node type. None until `reserve` has applied it.
        self._non_members: Counter[str] | None = None
        # An eviction deletes its pod, so its sighting is kept here. It stays listed until it has
        # been reported and the reconciler terminates the instance.
        self._evicted: dict[str, Sighting] = {}
        self._evictions_reported: set[str] = set()
        # By uid: when a pod was first seen terminating.
        self._terminating_since_s: dict[str, float] = {}

    async def instances(self) -> dict[str, Sighting]:
        """Return a sighting of each worker pod, with why it is pending if it is."""
        pods = await self._watch.pods()
        self._terminating_since_s = {
            pod["metadata"]["uid"]: self._first_seen_terminating_s(pod)
            for pod in pods
            if status.is_terminating(pod)
        }
        workers = {
            id: pod for pod in pods if (id := names.instance_of(pod, self.context.cluster_id))
        }
        found = self._evicted | {id: _sighting(pod) for id, pod in workers.items()}
        self._evictions_reported = {id for id, seen in found.items() if seen.evicted}
        pending = {
            id: pod
            for id, pod in workers.items()
            if status.is_pending(pod) and found[id].presence is Presence.UP
        }
        gang_wait = await self._gang_wait(pods)
        return found | await self._pending.sightings(
            pending, gang_wait, self._options.unschedulable_timeout_s
        )

    async def launch(self, launch: LaunchRequest) -> None:
        body = self._pod(launch, await load_join_config(self.context.state_dir))
        try:
            pod = await self._api.create(PODS, body)
        except KubernetesError as refusal:
            # A full quota refuses a pod before the API sees that it is already there.
            maybe_there = refusal.http_status == HTTPStatus.CONFLICT or refusal.over_quota
            found = await self._find(launch.instance_id) if maybe_there else None
            if not found:
                raise
            pod = found
        self._watch.expect(pod)

    async def terminate(self, instance_id: str) -> None:
        if instance_id in self._evictions_reported:
            self._evicted.pop(instance_id, None)
        name = names.pod_name(self.context.cluster_id, instance_id)
        if (pod := await self._find(instance_id)) is None:
            self._watch.forget(name)
        elif status.is_terminating(pod):
            _raise_if_stuck(pod, time.monotonic() - self._first_seen_terminating_s(pod))
        else:
            await self._api.delete(
                PODS, name, pod["metadata"]["uid"], gracePeriodSeconds=STOP_GRACE_S
            )

    async def check(self, needed: Collection[str] = ()) -> None:
        await self._watch.pods()
        # A pod that could be made but not deleted would leak.
        await self._find(_TRIAL_ID)
        await self._api.delete(
            PODS, names.pod_name(self.context.cluster_id, _TRIAL_ID), dryRun=["All"]
        )
        await self._read_options()
        await self._apply_secret(_TRIAL_JOIN_CONFIG, dry_run=True)
        await self._apply_pod_group(dry_run=True)
        await self._try_templates(needed)

    async def reserve(self) -> None:
        credentials.pin(self.context, await self._api.kube_context())
        await self._read_options()
        self._require_protection()
        await self._apply_pod_group()
        if not self._options.secret:
            await self._apply_secret(await load_join_config(self.context.state_dir))

    async def release(self) -> None:
        if gang := self._gang_metadata:
            await self._pod_group.remove(names.pod_group_name(gang.name))
        if not read_options().secret:
            await self._api.delete(SECRETS, names.secret_name(self.context.cluster_id))
        credentials.unpin(self.context)

    async def close(self) -> None:
        await self._watch.close()
        await self._api.close()

    @property
    def _gang_metadata(self) -> GangMetadata | None:
        return gang_metadata_of(self.spec)

    def _pod(self, launch: LaunchRequest, join_config: JoinConfig) -> Json:
        options = self._options._replace(owner=self._options.owner or self._own_secret)
        pod = build_pod(launch, self.context.cluster_id, join_config, options)
        schedulers.assign(pod, self.spec)
        if gang := self._gang_metadata:
            volcano.join(pod, gang, launch.node_type.name)
        return pod

    def _require_protection(self) -> None:
        """Raise if pods would run with less than the manifest asks for.

        The commands refuse such a manifest sooner, but a spec may also come by the gRPC API.
        """
        tls, network_policy = Tls.current() is not None, self._options.network_policy
        try:
            require_protection(self.spec, tls=tls, network_policy=network_policy)
        except InvalidInput as error:
            raise ProviderError(str(error)) from None

    async def _find(self, instance_id: str) -> Json | None:
        """Ask the API, and not the watch, for an instance's pod."""
        pod = await self._api.get(PODS, names.pod_name(self.context.cluster_id, instance_id))
        return pod if pod and names.instance_of(pod, self.context.cluster_id) else None

    def _first_seen_terminating_s(self, pod: Json) -> float:
        return self._terminating_since_s.setdefault(pod["metadata"]["uid"], time.monotonic())

    def _on_deleted(self, pod: Json) -> None:
        """Keep the sighting of an evicted pod that has been deleted, until it is reported."""
        id, detail = names.instance_of(pod, self.context.cluster_id), status.disruption(pod)
        if id and detail and id not in self._evictions_reported:
            self._evicted[id] = Sighting(Presence.EXITED, detail, evicted=True)

    async def _read_options(self) -> None:
        """Read the options from the environment, and look up their owner's uid if it is missing."""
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

    async def _apply_secret(self, join_config: JoinConfig, dry_run: bool = False) -> None:
        """Create or update the Secret with the join config's files, unless one is provided."""
        if self._options.secret:
            return
        cluster_id = self.context.cluster_id
        secret = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata_of(names.secret_name(cluster_id), cluster_id, self._options),
            "data": {
                file: base64.b64encode(data).decode() for file, data in join_config.secrets.items()
            },
        }
        made = (await self._api.apply(SECRETS, secret, dry_run))["metadata"]
        if not dry_run:
            identity = {"name": made["name"], "uid": made["uid"]}
            self._own_secret = {"apiVersion": "v1", "kind": "Secret"} | identity

    async def _apply_pod_group(self, dry_run: bool = False) -> None:
        """Create or update the PodGroup, or remove it if the cluster does not use Volcano."""
        if (gang := self._gang_metadata) is None:
            await self._pod_group.remove()
            return
        pods = await self._watch.pods()
        self._non_members = None if dry_run else volcano.non_members(self.spec, pods, gang)
        metadata = metadata_of(
            names.pod_group_name(gang.name), self.context.cluster_id, self._options
        )
        spec = volcano.pod_group_spec(self.spec, pods, gang)
        await self._pod_group.apply(gang, metadata, spec, dry_run)

    async def _gang_wait(self, pods: list[Json]) -> str:
        """Update the PodGroup if its members have changed, and return why the gang waits."""
        if self._non_members is None or (gang := self._gang_metadata) is None:
            return ""
        if self._non_members != volcano.non_members(self.spec, pods, gang):
            # The next `reserve` tries again, and reports the error.
            with contextlib.suppress(ProviderError):
                await self._apply_pod_group()
        return await self._pod_group.why_waiting(volcano.members(pods, gang))

    async def _try_templates(self, needed: Collection[str]) -> None:
        """Create each group's pod as a dry run.

        An invalid pod is an error, and a full quota is not. Any other refusal may be temporary, so
        it is an error only if the group is `needed`, or if every group is refused.
        """
        types = [each for each in self.spec.node_types if self.spec.bounds[each.name].maximum]
        refusals = []
        for node_type in types:
            pod = self._pod(LaunchRequest(_TRIAL_ID, node_type, _TRIAL_ID), _TRIAL_JOIN_CONFIG)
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
    if detail := status.failure(pod):
        evicted = bool(status.disruption(pod))
        return Sighting(Presence.EXITED, detail, evicted, status.bootstrap_failure(pod))
    return Sighting(Presence.UP)


def _raise_if_stuck(pod: Json, terminating_s: float) -> None:
    """Raise if a pod has been terminating for too long.

    Such a pod still counts towards maxReplicas, and the work that waits for it should say why.
    """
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
