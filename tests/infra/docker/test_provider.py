"""Tests the Docker provider by itself, with an image whose Python only waits."""

import asyncio
import json
from dataclasses import replace

import pytest

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE, NodeType
from roost.internal.causes_pb2 import Cause
from roost.state_dir.folder import ADDRESS, LOOPBACK, TOKEN, StateDir
from roost_autoscaler.providers.docker import provider as provider_module
from roost_autoscaler.providers.docker.engine import Engine
from roost_autoscaler.providers.docker.provider import DockerProvider
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext, ProviderError
from tests.infra.docker.engine import built, docker, inspect, nodes_of, unique_name
from tests.support.providers.contract import ProviderContract, Rig, listed

SECRET = "a-token-that-stays-secret"
# Its Python waits in place of the bootstrap. Given the label `greedy`, it takes all the memory.
WAITING = """
FROM {image}
USER root
RUN echo 'import signal, sys; "greedy" in str(sys.argv) and b"x" * 2**29; signal.pause()' \
    > "$(python -c 'import site; print(site.getsitepackages()[0])')/wait.pth"
USER 10001
"""


@pytest.fixture(scope="module")
def waiting_image(image):
    with built("-", input=WAITING.format(image=image)) as name:
        yield name


@pytest.fixture
async def make(waiting_image, tmp_path):
    state_dir, prefix, made = StateDir(tmp_path), unique_name(), []
    state_dir.store(TOKEN, SECRET)
    state_dir.store(ADDRESS, f"{LOOPBACK}:1")

    def make(cluster="ours", **settings):
        config = json.dumps({"image": waiting_image} | settings)
        types = (*NO_FILE.node_types, NodeType("w", max_workers=1))
        spec = replace(NO_FILE, node_types=types, provider="docker", provider_config_json=config)
        made.append(
            DockerProvider(ProviderContext(state_dir, f"{prefix}-{cluster}", LOOPBACK), spec)
        )
        return made[-1]

    yield make
    for provider in made:
        await provider.close()
        if left := nodes_of(provider.context.cluster_id):
            docker("rm", "--force", *left)


def launch(instance_id="w-1", labels=None, **amounts):
    resources = {name: int(amount * ONE) for name, amount in amounts.items()}
    return LaunchRequest(instance_id, NodeType("w", resources, labels or {}), instance_id)


async def exit_words(provider):
    found = await listed(provider, lambda found: found["w-1"].presence is Presence.EXITED)
    return found["w-1"].detail


@pytest.fixture
def never_started(monkeypatch):
    """Create containers without starting them, as if the autoscaler died between the two.

    A container that is never started needs no GPU.
    """
    monkeypatch.setattr(Engine, "start", lambda *_: None)


class TestContract(ProviderContract):
    @pytest.fixture
    def rig(self, make):
        async def crash(instance_id):
            docker("kill", *nodes_of(make().context.cluster_id, f"roost.instance-id={instance_id}"))

        return Rig(make, NodeType("w"), crash, lambda: len(nodes_of(make().context.cluster_id)))


async def test_a_container_has_its_limits_and_volumes_and_the_token_only_as_a_file(make, tmp_path):
    provider = make(volumes=[f"{tmp_path}:/data:ro"])
    await provider.launch(launch(CPU=0.5, memory=2**28))
    (found,) = inspect(*nodes_of(provider.context.cluster_id))
    limits = found["HostConfig"]
    assert (limits["NanoCpus"], limits["Memory"], limits["ShmSize"]) == (5 * 10**8, 2**28, 2**28)
    assert [(each["Destination"], each["RW"]) for each in found["Mounts"]] == [("/data", False)]
    assert SECRET not in json.dumps(found)
    assert docker("exec", found["Id"], "sh", "-c", 'cat "$ROOST_HOME/token"').stdout == SECRET


async def test_a_container_that_passes_its_memory_says_so(make):
    provider = make()
    await provider.launch(launch(labels={"greedy": "yes"}, memory=2**26))
    # The engine now and then loses the kernel's notice, and has only the status.
    words = await exit_words(provider)
    assert "status 137" in words
    assert "more memory" in words


async def test_an_image_without_python_says_so(make, image):
    with built("-", input=f"FROM {image}\nENV PATH=/nowhere") as without:
        provider = make(image=without)
        await provider.launch(launch())
        found = await listed(provider, lambda found: found["w-1"].presence is Presence.EXITED)
        await provider.terminate("w-1")
    assert found["w-1"].cause.code == Cause.NO_PYTHON


async def test_a_pull_is_shown_while_it_lasts_and_then_its_failure(make, registry):
    address, answering = registry
    provider = make(image=f"{address}/missing")
    with pytest.raises(ProviderError, match=r"cannot find the image .*missing.*Build it"):
        await provider.check()
    answering.clear()
    await provider.launch(launch())
    assert await provider.instances() == {
        "w-1": Sighting(Presence.UP, f"pulling the image {address}/missing")
    }
    answering.set()
    assert f"cannot pull the image {address}/missing" in await exit_words(provider)
    await provider.terminate("w-1")
    assert await provider.instances() == {}


async def test_a_launch_goes_on_once_its_image_has_come(make, waiting_image, monkeypatch):
    late = unique_name()
    monkeypatch.setattr(Engine, "pull", lambda _, name: docker("tag", waiting_image, name))
    provider = make(image=late)
    await provider.launch(launch())
    try:
        await listed(provider, lambda found: found["w-1"] == Sighting(Presence.UP))
    finally:
        await provider.terminate("w-1")
        docker("rmi", late)


@pytest.mark.parametrize(
    ("amounts", "settings", "words"),
    [
        ({"CPU": 4096}, {}, "no more CPUs than the engine has"),
        ({"memory": 1000}, {}, "more memory"),
        ({"GPU": 1}, {"gpus": [4096]}, "NVIDIA Container Toolkit|provider.gpus"),
        ({}, {"volumes": ["relative:target"]}, "Check the volumes"),
        ({}, {"network": "bridge"}, "cannot reach a cluster on 127.0.0.1"),
    ],
)
async def test_a_refusal_names_its_fix_and_leaves_no_container(make, amounts, settings, words):
    provider = make(**settings)
    with pytest.raises(ProviderError, match=words):
        await provider.launch(launch(**amounts))
    assert nodes_of(provider.context.cluster_id) == []


async def test_no_two_containers_get_one_gpu_even_from_two_clusters(make, never_started):
    ids = [unique_name() for _ in range(8)]
    ours, theirs = make(gpus=ids), make("theirs", gpus=ids)
    await asyncio.gather(
        *(each.launch(launch(f"w-{n}", GPU=2)) for each in (ours, theirs) for n in (1, 2))
    )
    found = inspect(*nodes_of(ours.context.cluster_id), *nodes_of(theirs.context.cluster_id))
    given = [id for each in found for id in each["HostConfig"]["DeviceRequests"][0]["DeviceIDs"]]
    assert sorted(given) == sorted(ids)
    with pytest.raises(ProviderError, match="other nodes leave 0 free"):
        await ours.launch(launch("w-3", GPU=1))
    await theirs.terminate("w-1")
    await ours.launch(launch("w-3", GPU=1))
    assert len(await ours.instances()) == 3


async def test_a_container_that_nobody_starts_counts_as_failed(make, never_started, monkeypatch):
    provider = make()
    await provider.launch(launch())
    assert (await provider.instances())["w-1"].presence is Presence.UP
    monkeypatch.setattr(provider_module, "START_TIMEOUT_S", 0)
    assert "never started" in await exit_words(provider)


async def test_a_stop_at_another_engine_is_not_taken_for_whole(make, monkeypatch, tmp_path):
    await make().launch(launch())
    with monkeypatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"unix://{tmp_path}/other.sock")
        with pytest.raises(ProviderError, match=r"looked in the Docker engine at .*other\.sock"):
            await make().release()
    await make().release()
