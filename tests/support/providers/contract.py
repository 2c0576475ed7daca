"""The tests that every provider must pass.

Each provider's test module subclasses `ProviderContract`, and gives it a `rig` fixture.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import pytest

from roost.core.autoscale.reconcile import Presence
from roost.core.model.spec import NodeType
from roost_autoscaler.providers.interface import LaunchRequest, Provider

_TIMEOUT_S = 60


class Rig(NamedTuple):
    """What the contract's tests need from the test module of one provider."""

    # Makes a new provider, of the cluster with this name. Each test has clusters of its own.
    provider: Callable[[str], Provider]
    # A node type whose instances stay up until they are ended.
    node_type: NodeType
    # Ends an instance of the cluster "ours" behind its provider's back, so that it stays listed.
    crash: Callable[[str], Awaitable[None]]
    # Counts the instances of the cluster "ours" without a provider, whose listing is by id and so
    # would hide a duplicate.
    count: Callable[[], int]


async def listed(provider, condition):
    """Wait until the provider's instances meet the condition, and return them."""
    async with asyncio.timeout(_TIMEOUT_S):
        while not condition(found := await provider.instances()):
            await asyncio.sleep(0.05)
    return found


def launch_of(rig, instance_id):
    return LaunchRequest(instance_id, rig.node_type, instance_id)


class ProviderContract:
    @pytest.fixture
    async def start(self, rig):
        async def end(provider):
            for id in await provider.instances():
                await provider.terminate(id)
            await listed(provider, lambda found: not found)
            await provider.release()

        async with contextlib.AsyncExitStack() as stack:

            async def start(cluster="ours"):
                provider = rig.provider(cluster)
                stack.push_async_callback(provider.close)
                stack.push_async_callback(end, provider)
                await provider.reserve()
                return provider

            yield start

    async def test_an_instance_is_listed_from_its_launch_until_it_is_terminated(self, rig, start):
        provider = await start()
        await provider.check()
        assert await provider.instances() == {}
        await provider.launch(launch_of(rig, "w-1"))
        assert (await provider.instances())["w-1"].presence is Presence.UP
        await provider.terminate("w-1")
        await listed(provider, lambda found: not found)

    async def test_launching_again_and_from_two_autoscalers_starts_one(self, rig, start):
        first, second = await start(), await start()
        await asyncio.gather(*(each.launch(launch_of(rig, "w-1")) for each in (first, second)))
        await first.launch(launch_of(rig, "w-1"))
        await second.launch(launch_of(rig, "w-1"))
        await listed(first, lambda found: "w-1" in found and rig.count() > 0)
        assert rig.count() == 1
        await second.terminate("w-1")
        await listed(await start(), lambda found: not found)
        assert rig.count() == 0

    async def test_a_new_provider_adopts_instances_whatever_their_names(self, rig, start):
        ids = {"Big_GPU.x-1", "big-gpu-x-1", f"{'n' * 40}-123456"}
        first = await start()
        for id in ids:
            await first.launch(launch_of(rig, id))
        await listed(await start(), lambda found: found.keys() == ids and rig.count() == len(ids))

    async def test_terminating_what_is_gone_or_never_was_is_no_error(self, rig, start):
        provider = await start()
        await provider.launch(launch_of(rig, "w-1"))
        for id in ("w-1", "w-1", "w-2"):
            await provider.terminate(id)
        await listed(provider, lambda found: not found)
        assert rig.count() == 0

    async def test_another_clusters_instance_is_neither_listed_nor_ended(self, rig, start):
        ours, theirs = await start(), await start("theirs")
        await theirs.launch(launch_of(rig, "w-1"))
        assert await ours.instances() == {}
        await ours.terminate("w-1")
        await ours.launch(launch_of(rig, "w-1"))
        await ours.terminate("w-1")
        await listed(ours, lambda found: not found)
        await ours.release()
        assert (await (await start("theirs")).instances())["w-1"].presence is Presence.UP

    async def test_an_instance_that_ends_by_itself_says_why(self, rig, start):
        provider = await start()
        await provider.launch(launch_of(rig, "w-1"))
        await rig.crash("w-1")
        found = await listed(provider, lambda found: found["w-1"].presence is Presence.EXITED)
        assert found["w-1"].cause
        await provider.terminate("w-1")
        await listed(provider, lambda found: not found)
