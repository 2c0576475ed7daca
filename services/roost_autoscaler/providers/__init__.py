"""Where nodes come from. A provider's library is imported only by a cluster that uses it."""

import importlib

from roost.core.autoscale.reconcile import Sighting
from roost.core.model.providers import (
    AWS_PROVIDER,
    DOCKER_PROVIDER,
    KUBERNETES_PROVIDER,
    PROCESS_PROVIDER,
    PROVIDERS,
    cannot_launch,
)
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import CLUSTER_ID, DEFAULT_CLUSTER_ID, StateDir
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)

_CLASSES = {
    PROCESS_PROVIDER: ("process", "ProcessProvider"),
    DOCKER_PROVIDER: ("docker", "DockerProvider"),
    KUBERNETES_PROVIDER: ("kubernetes", "KubernetesProvider"),
    AWS_PROVIDER: ("ec2", "Ec2Provider"),
}


class _Unusable(Provider):
    """So that the autoscaler keeps running, and waiting work names the cause."""

    poll_s = 1.0

    def __init__(self, site: ProviderContext, spec: ClusterSpec, cause: str) -> None:
        super().__init__(site, spec)
        self._cause = cause

    async def instances(self) -> dict[str, Sighting]:
        raise ProviderError(self._cause)

    async def launch(self, launch: LaunchRequest) -> None:
        raise ProviderError(self._cause)

    async def terminate(self, instance_id: str) -> None:
        raise ProviderError(self._cause)


def provider_for(spec: ClusterSpec, state_dir: StateDir, host: str) -> Provider:
    site, name = (
        ProviderContext(state_dir, state_dir.get(CLUSTER_ID) or DEFAULT_CLUSTER_ID, host),
        spec.provider,
    )
    if name not in PROVIDERS:
        return _Unusable(site, spec, cannot_launch(name))
    if name != PROCESS_PROVIDER and site.cluster_id == DEFAULT_CLUSTER_ID:
        # Two clusters with one tag would each end the other's instances.
        fix = f"set {CLUSTER_ID.variable} for every service, to a name that no other cluster has"
        return _Unusable(site, spec, f"provider {name} needs a tag for its instances: {fix}")
    module, class_name = _CLASSES[name]
    try:
        provider: Provider = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(
            site, spec
        )
    except ModuleNotFoundError as error:
        fix = f"install Roost with its extra, as in `pip install '.[{PROVIDERS[name].extra}]'`"
        return _Unusable(site, spec, f"provider {name} needs the package {error.name}: {fix}")
    return provider
