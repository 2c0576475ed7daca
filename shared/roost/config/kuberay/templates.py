"""Recovers a node type's pod template from a spec, whichever format of file it came from.

The Kubernetes provider builds its pods from these.
"""

import json
from collections import Counter
from typing import Any

from roost.config.kuberay.pods import read_pod
from roost.config.value import YamlValue
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import CPU, GPU, MEMORY
from roost.core.model.spec import NodeType

_LEGACY_SIZES = {CPU: "cpu", MEMORY: "memory", GPU: "nvidia.com/gpu"}


def template_of(node_type: NodeType) -> dict[str, Any]:
    """Return a new copy of a node type's pod template, which has at least one container."""
    config = json.loads(node_type.node_config_json or "{}")
    if "podType" in config:
        return _from_pod_type(config["podType"])
    template: dict[str, Any] = config.get("template", config)
    try:
        read_pod(_as_yaml_value(template))
    except InvalidInput:
        raise InvalidInput(
            f"node type {node_type.name} has no pod template: give its node_config a pod's `spec`, "
            "or use a KubeRay manifest"
        ) from None
    if template is config:
        # A launcher file's pod only idles, until a command is sent into it.
        template["spec"]["containers"][0] |= {"command": None, "args": None}
    return template


def requests_of(pod: dict[str, Any]) -> Counter[str]:
    """Return what a pod or a template requests of Kubernetes, in units."""
    return read_pod(_as_yaml_value({"spec": pod["spec"]})).effective_requests


def _from_pod_type(pod_type: dict[str, Any]) -> dict[str, Any]:
    """Build a template from a podType of the legacy Helm chart."""
    sizes = {name: pod_type[key] for key, name in _LEGACY_SIZES.items() if key in pod_type}
    container = {
        "name": "ray-node",
        "image": pod_type.get("image"),
        "resources": {"limits": sizes, "requests": dict(sizes)},
    }
    placement = {key: pod_type[key] for key in ("nodeSelector", "tolerations") if pod_type.get(key)}
    return {"spec": {"containers": [container], **placement}}


def _as_yaml_value(plain: object) -> YamlValue:
    if isinstance(plain, dict):
        return YamlValue("a pod", 1, {key: _as_yaml_value(each) for key, each in plain.items()})
    if isinstance(plain, list):
        return YamlValue("a pod", 1, [_as_yaml_value(each) for each in plain])
    return YamlValue("a pod", 1, None if plain is None else str(plain))
