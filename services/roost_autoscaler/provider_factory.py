"""Creates the provider that a spec names, for the service and for offline operations.

A provider's module is imported here by name, so only a cluster that uses it loads its library.
"""

import importlib

from roost.core.autoscale.reconcile import Sighting
from roost.core.model.providers import (
    AWS_PROVIDER,
    DOCKER_PROVIDER,
    GCP_PROVIDER,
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

# For each provider: its module under `roost_autoscaler.providers`, and its class.
_CLASSES = {
    PROCESS_PROVIDER: ("process", "ProcessProvider"),
    DOCKER_PROVIDER: ("docker.provider", "DockerProvider"),
    KUBERNETES_PROVIDER: ("kubernetes.provider", "KubernetesProvider"),
    AWS_PROVIDER: ("ec2.provider", "Ec2Provider"),
    GCP_PROVIDER: ("gce.provider", "GceProvider"),
}


class _UnusableProvider(Provider):
    """Stands in for a provider that cannot be created, and fails every call with the problem.

    The autoscaler thus keeps running, and waiting work shows why nothing launches.
    """

    poll_s = 1.0

    def __init__(self, context: ProviderContext, spec: ClusterSpec, problem: str) -> None:
        super().__init__(context, spec)
        self._problem = problem

    async def instances(self) -> dict[str, Sighting]:
        raise ProviderError(self._problem)

    async def launch(self, launch: LaunchRequest) -> None:
        raise ProviderError(self._problem)

    async def terminate(self, instance_id: str) -> None:
        raise ProviderError(self._problem)


def provider_for(spec: ClusterSpec, state_dir: StateDir, host: str) -> Provider:
    """Return the spec's provider, or one that fails every call if that cannot be used."""
    context = ProviderContext(state_dir, state_dir.get(CLUSTER_ID) or DEFAULT_CLUSTER_ID, host)
    name = spec.provider
    if name not in PROVIDERS:
        return _UnusableProvider(context, spec, cannot_launch(name))
    if name != PROCESS_PROVIDER and context.cluster_id == DEFAULT_CLUSTER_ID:
        # Two clusters with one tag would each end the other's instances.
        fix = f"set {CLUSTER_ID.variable} for every service, to a name that no other cluster has"
        return _UnusableProvider(
            context, spec, f"provider {name} needs a tag for its instances: {fix}"
        )
    module_name, class_name = _CLASSES[name]
    try:
        module = importlib.import_module(f"roost_autoscaler.providers.{module_name}")
        provider: Provider = getattr(module, class_name)(context, spec)
    except ModuleNotFoundError as error:
        fix = f"install Roost with its extra, as in `pip install '.[{PROVIDERS[name].extra}]'`"
        return _UnusableProvider(
            context, spec, f"provider {name} needs the package {error.name}: {fix}"
        )
    return provider
