"""Loads Kubernetes credentials from a kubeconfig or from the pod's service account.

The context in use is pinned in the state directory. Otherwise, after a `kubectl config
use-context`, `roost down` would look for the pods in the wrong cluster.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException, load_incluster_config, load_kube_config

from roost.state_dir.folder import Setting
from roost_autoscaler.providers.interface import ProviderContext, ProviderError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PINNED = Setting("", "kube-context")


class KubeContext(NamedTuple):
    """Where a set of credentials came from, and its default namespace."""

    # The kubeconfig's paths. Empty for a pod's own service account.
    kubeconfig: str
    name: str
    namespace: str

    @property
    def title(self) -> str:
        if self.kubeconfig:
            return f"context {self.name} of {self.kubeconfig}"
        return "this pod's service account"


async def load(pinned: KubeContext | None) -> tuple[Configuration, KubeContext]:
    """Load the credentials of the pinned context, or else of the environment's."""
    configuration, named = Configuration(), os.environ.get("KUBECONFIG")
    # From 3.13, Python refuses a CA with no key identifiers, as older EKS clusters have. kubectl
    # takes one. The chain and the server's name are still checked.
    configuration.disable_strict_ssl_verification = True
    has_kubeconfig = named or (pinned and pinned.kubeconfig)
    if not has_kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
        return configuration, _load_service_account(configuration)
    paths = _absolute(named or "~/.kube/config")
    if pinned and _any_exists(pinned.kubeconfig):
        paths = pinned.kubeconfig
    if not _any_exists(paths):
        raise ProviderError(
            f"there are no Kubernetes credentials, as there is no {paths}: set KUBECONFIG, or "
            "run the autoscaler in a pod with a service account"
        )
    try:
        loader = await load_kube_config(paths, pinned.name if pinned else None, configuration)
        current = loader.current_context or {}
        found = KubeContext(
            paths, current["name"], current["context"].get("namespace") or "default"
        )
    except Exception as error:
        raise ProviderError(
            f"cannot use the Kubernetes credentials in {paths}: {_without_secrets(error)}. "
            "See that `kubectl get pods` works with them"
        ) from None
    return configuration, pinned._replace(kubeconfig=paths) if pinned else found


def _absolute(paths: str) -> str:
    files = (Path(path).expanduser().absolute() for path in paths.split(os.pathsep) if path)
    return os.pathsep.join(map(str, files))


def _any_exists(paths: str) -> bool:
    return any(map(os.path.exists, paths.split(os.pathsep)))


def _load_service_account(configuration: Configuration) -> KubeContext:
    token, ca = str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt")
    try:
        load_incluster_config(configuration, token_filename=token, cert_filename=ca)
        return KubeContext("", "", (SERVICE_ACCOUNT / "namespace").read_text().strip())
    except (ConfigException, OSError) as error:
        raise ProviderError(
            f"cannot use this pod's service account ({error}): set automountServiceAccountToken "
            "to true for the pod, or set KUBECONFIG"
        ) from None


def _without_secrets(error: Exception) -> str:
    """Describe an error without the file's content, which the library quotes, tokens included."""
    if isinstance(error, ConfigException | OSError):
        return str(error).partition("{")[0].rstrip("/. ")
    return f"it is not a valid kubeconfig ({type(error).__name__})"


def pin(provider_context: ProviderContext, context: KubeContext) -> None:
    """Store a kubeconfig's context as the one that this cluster uses."""
    if context.kubeconfig and pinned(provider_context) != context:
        with contextlib.suppress(OSError):
            provider_context.state_dir.store(
                _PINNED, json.dumps([provider_context.cluster_id, *context])
            )


def pinned(provider_context: ProviderContext) -> KubeContext | None:
    """Return the context that is stored for this cluster, if there is one."""
    with contextlib.suppress(ValueError, TypeError):
        cluster_id, *context = json.loads(provider_context.state_dir.stored(_PINNED) or "")
        return KubeContext(*context) if cluster_id == provider_context.cluster_id else None
    return None


def unpin(provider_context: ProviderContext) -> None:
    if pinned(provider_context):
        with contextlib.suppress(OSError):
            provider_context.state_dir.forget(_PINNED)
