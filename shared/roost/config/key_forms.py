"""Knows which form of value (list, mapping, number, flag or text) each known key takes.

`keys` asks before it suggests a spelling, so that it never suggests a key that would refuse the
value. Keys are looked up by name alone. A key that takes several forms, in one format or across
formats, is in each of their sets.
"""

import re

from roost.config.quantity import NUMBER
from roost.config.value import YamlValue

_LISTS = frozenset(
    """
    applications args bundle_label_selector bundles claims cluster_synced_files command containerEnv
    deployments env envFrom fallback_strategy groups guestAccelerators imagePullSecrets
    initContainers placement_group_bundle_label_selector placement_group_bundles ports
    resourceClaims rsync_exclude rsync_filter sidecarContainers tasks tolerations
    topologySpreadConstraints user_config volumeMounts volumes workerGroupSpecs
    """.split()  # noqa: SIM905
)
_MAPPINGS = frozenset(
    """
    acceleratorConfig additionalWorkerGroups affinity annotations args auth autoscaling_policy
    available_node_types azure_arm_parameters common deletionStrategy dnsConfig docker file_mounts
    gcsFaultTolerance global head head_node headGroupSpec headService headServiceAnnotations image
    initArgs jobTemplate label_selector labels lifecycle limits metadata networkPolicy nodeSelector
    podSecurityContext podTypes provider ray-cluster rayClusterSpec rayResources rayStartParams
    requests resources runtime_env scaleStrategy securityContext serveService service spec status
    submitterPodTemplate template upgradeStrategy worker worker_nodes
    queues preemption
    """.split()  # noqa: SIM905
)
_ALSO_TEXT = ("image", "serveConfig", "user_config")
_LIST_NAME = re.compile(r".*_commands")
_MAPPING_NAME = re.compile(r".*(?:Options|_options|Config|_config)")
_NUMBER_NAME = re.compile(
    r".*(?:replicas|workers|hosts|seconds|minutes|_s|speed|price|count|priority|limit|cpus|gpus)",
    re.IGNORECASE,
)
_FLAG_NAME = re.compile(r"suspend|disabled|enable[A-Z].*")


def key_accepts(key: str, value: YamlValue) -> bool:
    """True if the value has a form that the key takes."""
    takes_list = key in _LISTS or bool(_LIST_NAME.fullmatch(key))
    takes_mapping = key in _MAPPINGS or bool(_MAPPING_NAME.fullmatch(key))
    if isinstance(value.content, list):
        return takes_list
    if isinstance(value.content, dict):
        return takes_mapping
    if not (text := value.text().strip()):
        return True
    if takes_list or takes_mapping:
        # Among the start parameters, `resources` is JSON in a string.
        return key in _ALSO_TEXT or (key == "resources" and "{" in text)
    if _NUMBER_NAME.fullmatch(key):
        is_auto = (key, text) == ("num_replicas", "auto")
        return is_auto or bool(NUMBER.fullmatch(text.replace("_", "")))
    return not _FLAG_NAME.fullmatch(key) or value.is_flag
