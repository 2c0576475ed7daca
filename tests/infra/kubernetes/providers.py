"""Fixtures and helpers for a provider that runs in the test's own process."""

import asyncio
import contextlib

import pytest

from roost.core.autoscale.reconcile import Presence
from roost.state_dir.folder import ADDRESS, LOOPBACK, TOKEN, StateDir
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext
from roost_autoscaler.providers.kubernetes import names
from roost_autoscaler.providers.kubernetes.provider import KubernetesProvider
from tests.infra.kubernetes.pods import unplaced
from tests.infra.kubernetes.proxy import Proxy
from tests.support.manifests import manifest, spec_of
from tests.support.providers.contract import listed
from tests.support.waiting import wait_until

SECRET_TOKEN = "the-clusters-token"


@pytest.fixture
async def provider_of(api, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    async with contextlib.AsyncExitStack() as stack:

        def provider_of(file=None, cluster="ours"):
            state_dir = StateDir(tmp_path / cluster)
            state_dir.store(TOKEN, SECRET_TOKEN)
            # These pods never get as far as a raylet.
            state_dir.store(ADDRESS, f"{LOOPBACK}:1")
            spec = spec_of(file or manifest(unplaced("w")))
            provider = KubernetesProvider(ProviderContext(state_dir, cluster, LOOPBACK), spec)
            stack.push_async_callback(provider.close)
            return provider

        yield provider_of


@pytest.fixture
def proxy(api):
    with contextlib.closing(Proxy(api)) as proxy:
        yield proxy


async def launch(provider, id="w-1"):
    """Launch an instance as the autoscaler does, and return its pod's name."""
    await provider.reserve()
    await provider.launch(LaunchRequest(id, provider.spec.types[id.rpartition("-")[0]], id))
    return names.pod_name(provider.context.cluster_id, id)


async def idling(api, name):
    """Wait until a pod whose command is IDLE has set its traps."""
    await asyncio.to_thread(wait_until, lambda: "idle" in api.log(name), 60, 0.3)


async def seen(provider, presence, words, id="w-1"):
    """Wait for a sighting that has these words."""

    def matches(found):
        return id in found and found[id].presence is presence and words in found[id].detail

    return (await listed(provider, matches))[id]


async def exited(provider, words, id="w-1"):
    return await seen(provider, Presence.EXITED, words, id)
