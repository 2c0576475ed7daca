"""Reads values for KubeRay's ray-cluster chart, by rendering the RayCluster that it would make.

Each value keeps its own line and name, so every rule for manifests applies to it unchanged.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from roost.config.cluster_config import FileReading
from roost.config.findings import Finding, warning
from roost.config.keys import misspelt_keys, unused_keys
from roost.config.kuberay.cluster import read_cluster_spec
from roost.config.kuberay.volcano import GANG_LABEL, PRIORITY_LABEL, SCHEDULER_LABEL
from roost.config.value import YamlValue
from roost.core.model.spec import MAX_WORKERS

_Defaults = Mapping[str, "str | _Defaults"]


def _resources(memory: str) -> _Defaults:
    amounts = {"cpu": "1", "memory": memory}
    return {"resources": {"limits": amounts, "requests": amounts}}


_BUILT_IN_GROUP = "smallGroup"
_DEFAULTS: _Defaults = {
    "image": {"repository": "rayproject/ray", "tag": "2.52.0"},
    "nameOverride": "kuberay",
    "head": _resources("5Gi"),
    "worker": {
        "groupName": "workergroup",
        "replicas": "1",
        "minReplicas": "1",
        "maxReplicas": "5",
        **_resources("1Gi"),
    },
    "additionalWorkerGroups": {
        _BUILT_IN_GROUP: {"disabled": "true", "maxReplicas": "5", **_resources("1Gi")}
    },
}

# The name of the chart, which is the key of its values where it is part of another chart.
_CHART = "ray-cluster"
# Any one of these keys at the top level identifies the format.
MARKER_KEYS = (
    *(_CHART, "head", "worker", "additionalWorkerGroups", "image", "nameOverride", "common"),
    *("fullnameOverride", "imagePullSecrets", "gcsFaultTolerance", "service"),
)
_TOP_KEYS = (
    *(*MARKER_KEYS, "annotations", "labels", "global"),
    # The heading that `helm get values` prints.
    *("USER-SUPPLIED VALUES", "COMPUTED VALUES"),
)
_CLUSTER_KEYS = ("rayVersion", "enableInTreeAutoscaling", "autoscalerOptions")
_COUNT_KEYS = ("replicas", "minReplicas", "maxReplicas", "numOfHosts")
_CONTAINER_KEYS = (
    *("resources", "command", "args", "lifecycle", "envFrom", "ports", "volumeMounts"),
    "securityContext",
)
_POD_KEYS = (
    *("initContainers", "nodeSelector", "tolerations", "affinity", "volumes", "resourceClaims"),
    *("serviceAccountName", "restartPolicy", "runtimeClassName", "topologySpreadConstraints"),
    *("dnsConfig", "dnsPolicy", "priority", "priorityClassName", "shareProcessNamespace"),
)
_GROUP_KEYS = (
    *(*_CONTAINER_KEYS, *_POD_KEYS, "rayStartParams", "initArgs", "image", "containerEnv"),
    *("labels", "annotations", "sidecarContainers", "podSecurityContext"),
)
_WORKER_KEYS = (*_GROUP_KEYS, *_COUNT_KEYS, "disabled")
_UNDER_HEAD = dict.fromkeys(_CLUSTER_KEYS, "Move it under head.")
_TOP_KEYS_WITHOUT_EFFECT = {
    **_UNDER_HEAD,
    **dict.fromkeys((*_COUNT_KEYS, "resources", "rayStartParams"), "Move it under worker."),
    **dict.fromkeys(("workers", "workerGroupSpecs"), "Use worker or additionalWorkerGroups."),
}
_OLDER_CHART_KEYS = {
    **dict.fromkeys(
        ("type", "initContainerImage", "initContainerSecurityContext"),
        "Only older versions of the chart read it. Remove it, unless you install one of those.",
    ),
    **{
        f"{old}Replicas": f"Only older versions of the chart read it. Set {new}Replicas too."
        for old, new in (("mini", "min"), ("maxi", "max"))
    },
}
# The operator's own labels, which are meant for the pod.
_POD_LABELS = (
    *(GANG_LABEL, PRIORITY_LABEL, SCHEDULER_LABEL, "ray.io/cluster", "ray.io/group"),
    *("ray.io/identifier", "ray.io/is-ray-node", "ray.io/node-type", "ray.io/serve"),
)
_HEAD_KEYS_WITHOUT_EFFECT = _OLDER_CHART_KEYS | dict.fromkeys(
    (*_COUNT_KEYS, "groupName"), "Remove it: a cluster has exactly one head."
)
_WORKER_KEYS_WITHOUT_EFFECT = {
    **_OLDER_CHART_KEYS,
    **_UNDER_HEAD,
    "suspend": "Use disabled: true.",
    "idleTimeoutSeconds": "Move it under head.autoscalerOptions.",
    "groupName": "Remove it: the group's key is its name.",
}


def read(document: YamlValue) -> FileReading:
    """Read Helm values, with the chart's defaults, as the cluster that they describe."""
    written = document[_CHART] if document[_CHART].given else document
    values = _merged(written, _DEFAULTS)
    head = values["head"]
    groups = {
        name: (_text_value(section, name), _additional_group(section))
        for name, section in values["additionalWorkerGroups"].entries().items()
    }
    workers = [(values["worker"]["groupName"], values["worker"]), *groups.values()]
    workers = [(name, section) for name, section in workers if not section["disabled"].flag()]
    spec = _mapping(
        values,
        **{key: head[key] for key in _CLUSTER_KEYS},
        headGroupSpec=_group(values, head, "ray-head"),
        workerGroupSpecs=replace(
            values, content=[_worker_group(values, *each) for each in workers]
        ),
    )
    name = values["fullnameOverride"].text(f"raycluster-{values['nameOverride'].text()}")
    metadata = _mapping(
        values,
        name=_text_value(values, name),
        labels=values["labels"],
        annotations=values["annotations"],
    )
    cluster, findings = read_cluster_spec(
        _mapping(document, metadata=metadata), spec, "Helm values"
    )
    findings += _findings(written, [each for _, each in workers])
    findings += _default_cap_warning(written["worker"], values["worker"], cluster.spec.autoscaling)
    return FileReading([cluster], findings)


def _merged(written: YamlValue, defaults: _Defaults, removable: bool = False) -> YamlValue:
    """Return the written values merged over the chart's defaults.

    A default takes the line of the nearest key that is written. An empty value reads as one that is
    left out, except under `resources` (`removable`), where it removes the default.
    """
    entries = written.entries()
    for key, default in defaults.items():
        value = written[key]
        if removable and key in entries and not value.given:
            continue
        if not isinstance(default, str):
            entries[key] = _merged(value, default, removable or key == "resources")
        elif not value.given:
            entries[key] = replace(value, content=default, defaulted=True)
    return replace(written, content=entries)


def _additional_group(section: YamlValue) -> YamlValue:
    """Return an entry of additionalWorkerGroups, with default resources if it has none.

    The chart does not merge such a group over defaults: it uses them whole, or not at all.
    """
    return section if section["resources"].content else _merged(section, _resources("1Gi"))


def _text_value(location: YamlValue, text: str) -> YamlValue:
    """Return `text` as a quoted value at `location`."""
    return replace(location, content=text, quoted=True)


def _mapping(location: YamlValue, /, **entries: YamlValue) -> YamlValue:
    """Return a mapping at `location` of those entries that are given."""
    return replace(location, content={key: value for key, value in entries.items() if value.given})


def _worker_group(values: YamlValue, name: YamlValue, section: YamlValue) -> YamlValue:
    """Render one entry of workerGroupSpecs."""
    counts = {key: section[key] for key in _COUNT_KEYS}
    for key in ("maxReplicas", "numOfHosts"):
        if _is_zero(section[key]):
            del counts[key]
    group = _group(values, section, "ray-worker")
    return _mapping(section, **group.entries(), **counts, groupName=name)


def _is_zero(count: YamlValue) -> bool:
    """True if a count is written as 0, which the chart treats as left out."""
    return count.count(1, MAX_WORKERS) == 0


def _group(values: YamlValue, section: YamlValue, container_name: str) -> YamlValue:
    """Render what the head and worker groups share: start parameters and the pod template."""
    params = section["rayStartParams"].entries() | section["initArgs"].entries()
    quoted = {key: replace(value, quoted=True) for key, value in params.items()}
    containers = [
        _container(values, section, container_name),
        *section["sidecarContainers"].items(),
    ]
    pod = _mapping(
        section,
        **{key: section[key] for key in _POD_KEYS},
        containers=replace(section, content=containers),
        securityContext=section["podSecurityContext"],
        imagePullSecrets=values["imagePullSecrets"],
    )
    metadata = _mapping(section, labels=section["labels"], annotations=section["annotations"])
    return _mapping(
        section,
        rayStartParams=replace(section["rayStartParams"], content=quoted),
        template=_mapping(section, metadata=metadata, spec=pod),
    )


def _container(values: YamlValue, section: YamlValue, name: str) -> YamlValue:
    """Render a group's Ray container."""
    image = section["image"] if section["image"].content else values["image"]
    variables = [*values["common"]["containerEnv"].items(), *section["containerEnv"].items()]
    return _mapping(
        section,
        **{key: section[key] for key in _CONTAINER_KEYS},
        name=_text_value(section, name),
        image=_text_value(image["tag"], f"{image['repository'].text()}:{image['tag'].text()}"),
        imagePullPolicy=image["pullPolicy"],
        env=replace(section["containerEnv"], content=variables),
    )


def _default_cap_warning(
    written: YamlValue, merged: YamlValue, autoscaling: bool
) -> Iterator[Finding]:
    """Warn if the workers' cap comes from the chart's default for maxReplicas.

    That default has changed, and values do not say which version of the chart they are for.
    """
    if written["maxReplicas"].given or merged["disabled"].flag():
        return
    cap = merged["maxReplicas"].count(0, MAX_WORKERS)
    asked = max(merged[key].count(0, MAX_WORKERS) for key in ("replicas", "minReplicas"))
    if autoscaling or asked > cap:
        yield warning(
            written,
            f"{written['maxReplicas'].name} is left out, so the cap of {cap} is a default of "
            "today's chart: older versions of the chart have no limit",
            f"Set {written['maxReplicas'].name} to the cap that you want.",
        )


def _findings(written: YamlValue, enabled: list[YamlValue]) -> Iterator[Finding]:
    """Yield warnings about the values as written. `enabled` are the worker groups in use."""
    yield from unused_keys(written, _TOP_KEYS, _TOP_KEYS_WITHOUT_EFFECT)
    yield from misspelt_keys(written["image"], ("repository", "tag"))
    head_keys = (*_GROUP_KEYS, *_CLUSTER_KEYS, "headService")
    yield from unused_keys(written["head"], head_keys, _HEAD_KEYS_WITHOUT_EFFECT)
    worker_keys = (*_WORKER_KEYS, "groupName")
    yield from unused_keys(written["worker"], worker_keys, _WORKER_KEYS_WITHOUT_EFFECT)
    for name, section in written["additionalWorkerGroups"].entries().items():
        yield from unused_keys(section, _WORKER_KEYS, _WORKER_KEYS_WITHOUT_EFFECT)
        if name == _BUILT_IN_GROUP and section.content and not section["disabled"].given:
            message = f"{section.name} has no effect, as the chart disables that group"
            yield warning(section, message, "Add disabled: false, or give the group another name.")
    for section in enabled:
        if _is_zero(maximum := section["maxReplicas"]):
            message = f"{maximum.name} is 0, which the chart renders as {MAX_WORKERS}: no limit"
            yield warning(maximum, message, "For no workers, add disabled: true.")
    for section in (written["head"], *enabled):
        for key, label in section["labels"].entries().items():
            if key.startswith("ray.io/") and key not in _POD_LABELS:
                message = f"{label.name} labels the pod and not the node, so no selector matches it"
                yield warning(
                    label, message, "Use a RayCluster manifest, whose groups have labels."
                )
