"""Tests `serve.multiplexed` in this process. `test_live_traffic.py` has it in replicas."""

import asyncio
import gc

import pytest

from roost import serve
from roost.serve._replica import multiplexing
from roost.serve.exceptions import RayServeException
from tests.serve.test_batching import outcomes, turns


@pytest.fixture(autouse=True)
def caches(monkeypatch):
    monkeypatch.setattr(multiplexing, "caches", fresh := multiplexing._ModelCaches())
    return fresh


class Model:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def __del__(self):
        self.events.append(f"-{self.name}")
        if self.name == "messy":
            raise OSError("still mounted")


class Host:
    def __init__(self):
        self.events, self.go = [], asyncio.Event()
        self.go.set()

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(self, model_id):
        self.events.append(f"+{model_id}")
        await self.go.wait()
        if model_id == "missing":
            raise FileNotFoundError(model_id)
        if model_id == "nested":
            await self.load("base")
        return Model(model_id, self.events)

    async def name_of(self, model_id):
        return (await self.load(model_id)).name


async def test_the_least_recently_used_model_is_unloaded_once_before_the_next_loads(caches):
    host = Host()
    for model_id in "abacb":
        assert await host.name_of(model_id) == model_id
    gc.collect()
    assert host.events == ["+a", "+b", "-b", "+c", "-a", "+b"]
    assert caches.model_ids == {"b", "c"}
    await caches.unload_all()
    assert host.events[6:] == ["-c", "-b"]


async def test_a_model_loads_once_for_all_who_ask_even_if_the_first_leaves(caches):
    host = Host()
    host.go.clear()
    first, unwanted, *others = [asyncio.create_task(host.load(each)) for each in "abaaa"]
    await turns()
    assert caches.model_ids == {"a", "b"}
    first.cancel()
    unwanted.cancel()
    await turns()
    host.go.set()
    assert len(set(await outcomes(*others))) == 1
    assert (host.events, caches.model_ids) == (["+a"], {"a"})


async def test_a_failed_load_fails_its_waiters_and_is_tried_again(caches):
    host = Host()
    *errors, name = await outcomes(host.load("missing"), host.load("missing"), host.name_of("a"))
    assert ([type(each) for each in errors], name) == ([FileNotFoundError] * 2, "a")
    with pytest.raises(FileNotFoundError):
        await host.load("missing")
    assert (host.events, caches.model_ids) == (["+missing", "+a", "+missing"], {"a"})
    with pytest.raises(RayServeException, match="asked itself for 'base'"):
        await host.load("nested")


async def test_a_model_in_use_is_unloaded_after_its_request_but_not_without_limit(monkeypatch):
    host, done = Host(), asyncio.Event()

    async def use(model_id):
        await host.load(model_id)
        await done.wait()

    users = [asyncio.create_task(use(each)) for each in "abc"]
    await turns(50)
    assert host.events == ["+a", "+b"]
    users[0].cancel()
    await host.load("c")
    monkeypatch.setattr(multiplexing, "_IN_USE_TIMEOUT_S", 0)
    await host.load("d")
    assert host.events == ["+a", "+b", "-a", "+c", "-b", "+d"]
    done.set()
    await outcomes(*users)


async def test_an_error_in_unloading_fails_no_request(capsys):
    host = Host()
    assert await outcomes(*map(host.name_of, ["messy", "a", "b"])) == ["messy", "a", "b"]
    assert "'messy' did not clean up: OSError: still mounted" in capsys.readouterr().err


async def test_each_function_has_its_own_cache_which_may_have_no_limit(caches):
    @serve.multiplexed(max_num_models_per_replica=-1)
    async def upper(model_id):
        return model_id.upper()

    @serve.multiplexed
    async def doubled(model_id):
        return model_id * 2

    assert await outcomes(*map(upper, "abcde"), doubled(model_id="a")) == [*"ABCDE", "aa"]
    assert caches.model_ids == set("abcde")


async def test_bad_ids_and_options_are_refused():
    with pytest.raises(ValueError, match="in the header serve_multiplexed_model_id"):
        await Host().load(serve.get_multiplexed_model_id())
    with pytest.raises(TypeError, match="must be a str, not 7"):
        await Host().load(7)
    with pytest.raises(ValueError, match="max_num_models_per_replica is 0"):
        serve.multiplexed(max_num_models_per_replica=0)
    with pytest.raises(TypeError, match="goes on an `async def`"):
        serve.multiplexed()(len)


async def test_a_task_that_goes_through_many_models_keeps_nothing_of_them():
    host, task = Host(), asyncio.current_task()
    before = len(task._callbacks or ())
    for number in range(20):
        await host.load(str(number))
    assert len(task._callbacks) == before + 2
