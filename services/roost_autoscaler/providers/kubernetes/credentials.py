"""Where the API is, who we are to it, and which namespace is ours by default."""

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
    # Empty for a pod's own service account.
    kubeconfig: str
    name: str
    namespace: str

    @property
    def title(self) -> str:
        if self.kubeconfig:
            return f"context {self.name} of {self.kubeconfig}"
        return "this pod's service account"


async def load(pinned: KubeContext | None) -> tuple[Configuration, KubeContext]:
    configuration, named = Configuration(), os.environ.get("KUBECONFIG")
    if not (pinned and pinned.kubeconfig) and not named and "KUBERNETES_SERVICE_HOST" in os.environ:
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
    """The library and its YAML parser quote the file, tokens included."""
    if isinstance(error, ConfigException | OSError):
        return str(error).partition("{")[0].rstrip("/. ")
    return f"it is not a valid kubeconfig ({type(error).__name__})"


def pin(site: ProviderContext, context: KubeContext) -> None:
    """Else, after `kubectl config use-context`, `roost down` would look in the wrong place."""
    if context.kubeconfig and pinned(site) != context:
        with contextlib.suppress(OSError):
            site.state_dir.store(_PINNED, json.dumps([site.cluster_id, *context]))


def pinned(site: ProviderContext) -> KubeContext | None:
    with contextlib.suppress(ValueError, TypeError):
        cluster_id, *context = json.loads(site.state_dir.stored(_PINNED) or "")
        return KubeContext(*context) if cluster_id == site.cluster_id else None
    return None


def unpin(site: ProviderContext) -> None:
    if pinned(site):
        with contextlib.suppress(OSError):
            site.state_dir.forget(_PINNED)
