"""Tests the reconciler against a provider that misbehaves in ways that local processes cannot."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import provider_says
from roost.core.model.spec import NO_FILE, NodeType
from roost.core.model.states import InstanceState
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import Observation
from roost_autoscaler.providers.interface import Provider, ProviderError
from roost_autoscaler.reconciler import Reconciler


class AwkwardProvider(Provider):
    poll_s = 0.01

    def __init__(self):
        super().__init__(None, NO_FILE)
        self.listed = {"orphan", "clinging"}
        self.launches = []
        self.list_error = None

    async def instances(self):
        if self.list_error:
            raise self.list_error
        return dict.fromkeys(self.listed, Sighting(Presence.UP))

    async def launch(self, launch):
        instance_id = launch.instance_id
        self.launches.append(instance_id)
        if instance_id == "hanging":
            await asyncio.Event().wait()
        if instance_id == "buggy":
            raise KeyError("subnet")
        self.listed.add(instance_id)

    async def terminate(self, instance_id):
        if instance_id == "clinging":
            raise OSError("no route")
        self.listed.remove(instance_id)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def is_current():
    return True


@pytest.fixture
async def running():
    state, provider, reports = State(), AwkwardProvider(), asyncio.Queue()
    states = dict.fromkeys(["hanging", "buggy", "good"], InstanceState.LAUNCHING)
    states |= {"clinging": InstanceState.STOPPING, "vanished": InstanceState.RUNNING}
    for id, each in states.items():
        state.instances.live[id] = Instance(id, NodeType("w"), id, 0, state=each)
        state.replicas[id] = [id]
    task = asyncio.create_task(Reconciler(state, provider, reports.put, is_current).run())

    async def observed(count):
        while len((report := await reports.get()).observations) != count:
            pass
        return {
            each.instance_id: each.gone or cause_words(getattr(each, each.WhichOneof("kind")))
            for each in report.observations
        }

    yield provider, observed
    task.cancel()


async def test_one_bad_instance_holds_up_no_other(running):
    provider, observed = running
    expected = {"buggy": "KeyError: 'subnet'", "clinging": "OSError: no route", "vanished": True}
    # It repeats what it saw until the log shows it, and does not launch again meanwhile.
    assert [await observed(3), await observed(3)] == [expected, expected]
    assert provider.listed == {"good", "clinging"}
    assert provider.launches == ["hanging", "buggy", "good"]


async def test_a_provider_that_cannot_list_fails_new_launches_and_kills_no_node(running):
    provider, observed = running
    provider.list_error = PermissionError("denied")
    found = await observed(4)
    assert "vanished" not in found
    assert found["good"] == "cannot list instances: PermissionError: denied"


@contextlib.asynccontextmanager
async def one_launch(provider):
    state, reports, provider.listed = State(), asyncio.Queue(), set()
    state.instances.live["w-1"] = Instance("w-1", NodeType("w"), "w-1", 0)
    state.replicas["w-1"] = ["w-1"]
    task = asyncio.create_task(Reconciler(state, provider, reports.put, is_current).run())
    yield state, reports
    task.cancel()


async def test_a_launch_on_its_way_outlasts_a_list_that_fails():
    async with one_launch(provider := AwkwardProvider()) as (_, reports):
        await until(lambda: "w-1" in provider.listed)
        provider.list_error = ProviderError("throttled")
        [seen] = (await reports.get()).observations
    delay = Cause(code=Cause.CANNOT_LIST, behind=provider_says("throttled"))
    assert seen == Observation(instance_id="w-1", delayed=delay)


async def test_an_instance_that_is_slow_to_end_is_not_asked_at_every_round():
    class Slow(AwkwardProvider):
        lists = terminations = 0

        async def instances(self):
            self.lists += 1
            return {"w-1": Sighting(Presence.UP), "orphan": Sighting(Presence.UP)}

        async def terminate(self, instance_id):
            self.terminations += 1

    async with one_launch(provider := Slow()):
        await until(lambda: provider.lists > 10)
    assert provider.terminations == 1


async def test_nothing_is_launched_until_the_provider_has_reserved_for_the_spec():
    class Denied(AwkwardProvider):
        async def reserve(self):
            if self.spec.name != "mended":
                raise ProviderError("may not create a PodGroup")

    async with one_launch(provider := Denied()) as (state, reports):
        [seen] = (await reports.get()).observations
        assert (seen.failed.text, provider.launches) == ("may not create a PodGroup", [])
        state.instances.live = {"w-2": Instance("w-2", NodeType("w"), "w-2", 0)}
        state.replicas["w-2"], state.spec = ["w-2"], replace(state.spec, name="mended")
        await until(lambda: provider.launches == ["w-2"])


async def test_a_state_that_lags_neither_ends_a_new_instance_nor_starts_an_old_one():
    state, provider, asked = State(), AwkwardProvider(), asyncio.Queue()
    provider.listed = {"new"}
    state.instances.live["old"] = Instance("old", NodeType("w"), "old", 0)

    async def catch_up():
        state.instances.live = {"new": Instance("new", NodeType("w"), "new", 0)}
        asked.put_nowait(None)
        return True

    task = asyncio.create_task(Reconciler(state, provider, asked.put, catch_up).run())
    await asked.get(), await asked.get()
    task.cancel()
    assert (provider.listed, provider.launches) == ({"new"}, [])
