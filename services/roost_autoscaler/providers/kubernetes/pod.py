"""Builds an instance's pod from its group's template, for the provider. It makes no API calls."""

from pathlib import PurePosixPath

from roost.config.kuberay.templates import template_of
from roost.core.model.errors import InvalidInput
from roost.kit import script
from roost.kit.bootstrap import CONTAINER_FOLDER
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig
from roost_autoscaler.providers.kubernetes import names
from roost_autoscaler.providers.kubernetes.names import Json
from roost_autoscaler.providers.kubernetes.options import IMAGE_VARIABLE, Options
from roost_autoscaler.providers.kubernetes.startup import start_raylet, verbatim

_SECRETS_FOLDER = PurePosixPath("/var/run/roost")
_SHARED_MEMORY, _SCRATCH = "/dev/shm", "/tmp"
_COMMAND_ANNOTATION = "roost.io/command"
_GRACE_VARIABLE = "ROOST_PREEMPTION_GRACE"
# The time that is left for the raylet to exit, between its drain and the kubelet's SIGKILL.
_EXIT_MARGIN_S = 5
# A raylet refuses a longer drain than this.
_MAX_DRAIN_S = 86_400
# These disown a pod that names them as its controller and does not match their selector.
_POD_CONTROLLERS = ("DaemonSet", "Job", "ReplicaSet", "ReplicationController", "StatefulSet")


def metadata_of(name: str, cluster_id: str, options: Options) -> Json:
    """Return the metadata that every Kubernetes object of a cluster has."""
    metadata: Json = {"name": name, "labels": {names.CLUSTER_LABEL: names.label_value(cluster_id)}}
    if owner := options.owner:
        # `kubectl drain` refuses a node that has a pod with no controller.
        metadata["ownerReferences"] = [
            owner | {"controller": owner["kind"] not in _POD_CONTROLLERS}
        ]
    return metadata


def build_pod(
    launch: LaunchRequest, cluster_id: str, join_config: JoinConfig, options: Options
) -> Json:
    """Return the pod for an instance, or raise `ProviderError` if its template is unusable."""
    try:
        return _build(launch, cluster_id, join_config, options)
    except InvalidInput as error:
        raise ProviderError(str(error)) from None
    except (AttributeError, TypeError):
        # The reader checks a template only where it bears on resources.
        raise ProviderError(
            f"the pod template of group {launch.node_type.name} has a list where a mapping "
            "belongs, or the reverse: check its labels, env, volumes, mounts, probes and hooks"
        ) from None


def _build(
    launch: LaunchRequest, cluster_id: str, join_config: JoinConfig, options: Options
) -> Json:
    """Return the pod for a launch: its node type's template, changed to run a raylet."""
    template = template_of(launch.node_type)
    spec, written = template["spec"], template.get("metadata") or {}
    container = spec["containers"][0]
    # The autoscaler replaces a node that ends, under a new id.
    spec["restartPolicy"] = "Never"
    if spec.get("hostNetwork") and spec.get("dnsPolicy") in (None, "ClusterFirst"):
        # On the host's network, ClusterFirst means the Kubernetes node's resolver, which does not
        # know the head's Service.
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"
    # A failed pod is deleted with its logs, so its status must hold the end of them.
    for each in (container, *(spec.get("initContainers") or ())):
        each["terminationMessagePolicy"] = "FallbackToLogsOnError"
    start_raylet(
        spec, [*join_config.arguments(launch), f"--give-up-after={options.give_up_after_s}"]
    )
    _set_image(spec, options, launch.node_type.name)
    _mount_secrets(spec, join_config, options.secret or names.secret_name(cluster_id))
    _mount_kit(spec)
    _mount_shared_memory(spec)
    _mount_scratch(spec)
    _set_grace(spec)
    metadata = metadata_of(names.pod_name(cluster_id, launch.instance_id), cluster_id, options)
    metadata["labels"] = {
        **(written.get("labels") or {}),
        **metadata["labels"],
        names.ROLE_LABEL: names.WORKER,
        names.GROUP_LABEL: names.label_value(launch.node_type.name),
        names.REPLICA_LABEL: names.label_value(launch.replica_id),
        names.HOST_INDEX_LABEL: str(launch.host_index),
    }
    metadata["labels"] = dict(launch.node_type.labels) | metadata["labels"]
    metadata["annotations"] = {
        **(written.get("annotations") or {}),
        _COMMAND_ANNOTATION: script.roost_command(join_config.address),
        names.INSTANCE_ANNOTATION: launch.instance_id,
        names.CONTAINER_ANNOTATION: container.setdefault("name", "raylet"),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _set_image(spec: Json, options: Options, group: str) -> None:
    container = spec["containers"][0]
    container["image"] = options.image or container.get("image")
    if not container["image"]:
        raise ProviderError(f"group {group} names no image: give it one, or set {IMAGE_VARIABLE}")
    if options.pull_policy:
        container["imagePullPolicy"] = options.pull_policy
    for name in options.pull_secrets:
        _upsert(spec, "imagePullSecrets", {"name": name})


def _mount_secrets(spec: Json, join_config: JoinConfig, secret: str) -> None:
    """Mount the join config's files and no others, as a Secret that we are given may have more."""
    items = [{"key": file, "path": file} for file in sorted(join_config.secrets)]
    source = {"secret": {"secretName": secret, "items": items, "defaultMode": 0o444}}
    _mount(spec, "roost-secrets", source, str(_SECRETS_FOLDER), readOnly=True)
    for name, value in join_config.environment(_SECRETS_FOLDER).items():
        _upsert(spec["containers"][0], "env", {"name": name, "value": verbatim(value)})


def _mount_kit(spec: Json) -> None:
    """Mount a folder for the kit, and the `roost` command, which an annotation of the pod holds."""
    container = spec["containers"][0]
    _mount(spec, "roost-kit", {"emptyDir": {}}, CONTAINER_FOLDER)
    if not _has_mount(container, script.UNKNOWN_USERS_PACKAGES):
        _mount(spec, "roost-user-site", {"emptyDir": {}}, script.UNKNOWN_USERS_PACKAGES)
    # A mount inside one of the template's would write to that volume, or fail.
    path = PurePosixPath(script.COMMAND_PATH)
    if not any(_has_mount(container, str(each)) for each in (path, *path.parents)):
        field = {"fieldPath": f"metadata.annotations['{_COMMAND_ANNOTATION}']"}
        source = {"downwardAPI": {"items": [{"path": "roost", "fieldRef": field, "mode": 0o555}]}}
        _mount(spec, "roost-command", source, str(path), subPath="roost")


def _mount_shared_memory(spec: Json) -> None:
    """Mount a /dev/shm for the object store, as a container's own has only 64 MiB."""
    container = spec["containers"][0]
    if _has_mount(container, _SHARED_MEMORY):
        return
    limit = ((container.get("resources") or {}).get("limits") or {}).get("memory")
    empty_dir = {"medium": "Memory"}
    if limit:
        empty_dir["sizeLimit"] = limit
    _mount(spec, "roost-shared-memory", {"emptyDir": empty_dir}, _SHARED_MEMORY)


def _mount_scratch(spec: Json) -> None:
    """Mount a writable /tmp if the root is read-only. Templates often mount only /tmp/ray."""
    container = spec["containers"][0]
    read_only = (container.get("securityContext") or {}).get("readOnlyRootFilesystem")
    if read_only and not _has_mount(container, _SCRATCH):
        _mount(spec, "roost-scratch", {"emptyDir": {}}, _SCRATCH)


def _set_grace(spec: Json) -> None:
    """Let an evicted raylet drain for its pod's grace period, unless the template sets the time."""
    container, grace_s = spec["containers"][0], spec.get("terminationGracePeriodSeconds")
    if isinstance(grace_s, int) and all(v.get("name") != _GRACE_VARIABLE for v in container["env"]):
        drain_s = min(max(grace_s - _EXIT_MARGIN_S, 0), _MAX_DRAIN_S)
        _upsert(container, "env", {"name": _GRACE_VARIABLE, "value": str(drain_s)})


def _has_mount(container: Json, path: str) -> bool:
    return any(str(each.get("mountPath")).rstrip("/") == path for each in container["volumeMounts"])


def _mount(spec: Json, name: str, source: Json, path: str, **more: bool | str) -> None:
    _upsert(spec, "volumes", {"name": name, **source})
    _upsert(spec["containers"][0], "volumeMounts", {"name": name, "mountPath": path, **more})


def _upsert(parent: Json, key: str, item: Json) -> None:
    """Add an item to the list under `key`, replacing any item of the same name."""
    others = [old for old in parent.get(key) or [] if old.get("name") != item["name"]]
    parent[key] = [*others, item]
