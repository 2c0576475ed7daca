"""Tests that what earlier versions stored opens whole. Never change these fixtures: add to them.

Each folder under tests/fixtures/format-N has a log, as batches with a length before each; a
snapshot from its middle, as Redis holds it; and the facts at its end. Each file under
tests/fixtures/cluster is a stopped cluster, and `test_stored_programs.py` resumes those whose names
do not start with "home". `stored_fixtures.py` writes them all.
"""

import functools
import json
import zlib
from pathlib import Path
from unittest import mock

import pytest

import roost
from roost import protocol, serve
from roost.core.fold import apply_batch
from roost.core.snapshot import SNAPSHOT_FORMAT
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch, Event
from roost.internal.snapshot_pb2 import Snapshot, SnapshotInfo
from roost.state_dir.format_version import STATE_DIR_FORMAT
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import take_leadership
from roost.store.log import LOG_FORMAT, Log, unpack
from tests.integration.stored_data.stored_fixtures import (
    CLUSTER_FILE,
    facts,
    load_cluster,
    read_log,
)
from tests.support.control_client import Control
from tests.support.driving import Caller, driving
from tests.support.redis import running_redis
from tests.support.sandbox import Cluster
from tests.support.waiting import wait_until

FIXTURES = Path(__file__).parents[2] / "fixtures"
FOLDERS = sorted(FIXTURES.glob("format-*/*/"))


@pytest.fixture(scope="module")
def shared_redis_url():
    with running_redis() as url:
        yield url


@pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)
async def test_a_stored_log_and_snapshot_open(folder, shared_redis_url):
    whole, store = (
        State(),
        await ClusterStore.connect(shared_redis_url, folder.parent.name + folder.name),
    )
    log, epoch = Log(store), (await take_leadership(store, "here")).epoch
    for batch in read_log(folder):
        apply_batch(whole, batch)
    for batch in read_log(folder, Batch.FromString):
        await log.append(batch, {})
    packed = (folder / "snapshot").read_bytes()
    info = SnapshotInfo(sequence=unpack(packed).sequence)
    await log.store_snapshot(epoch, info, packed)
    await log.trim(epoch, info)

    resumed = await log.start()
    assert 1 < resumed.sequence < whole.sequence
    await log.catch_up(resumed)
    await store.close()
    assert facts(whole) == facts(resumed) == json.loads((folder / "facts.json").read_text())


def test_every_format_and_every_kind_of_event_has_a_fixture():
    batches = [batch for folder in FOLDERS for batch in read_log(folder, Batch.FromString)]
    kinds = {field.name for field in Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
    # Only the reader of Ray clusters emits this, and it stores nothing.
    kinds.remove("work_observed")
    assert kinds - {e.WhichOneof("kind") for batch in batches for e in batch.events} == set()
    assert {batch.format for batch in batches} == set(range(1, LOG_FORMAT + 1))
    stored = (zlib.decompress((folder / "snapshot").read_bytes()) for folder in FOLDERS)
    snapshots = {Snapshot.FromString(data).format for data in stored}
    assert snapshots == set(range(1, SNAPSHOT_FORMAT + 1))
    assert (
        FIXTURES / f"cluster/home-{STATE_DIR_FORMAT}-actor-{protocol.ACTOR_FORMAT}.json.gz"
    ).exists()
    for number in range(1, protocol.ACTOR_FORMAT + 1):
        for name in ("programs", "rayservice"):
            assert (FIXTURES / f"cluster/{name}-actor-{number}.json.gz").exists()


@pytest.fixture
def stopped():
    cluster = Cluster()
    yield cluster
    print(cluster.logs())
    cluster.close()


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("cluster/home-*")), ids=lambda path: path.name
)
def test_a_stored_cluster_resumes(path, shared_redis_url, stopped):
    python = load_cluster(path, stopped.state_dir, shared_redis_url)
    stopped.up(CLUSTER_FILE)

    control = Control(stopped.address, stopped.token)
    wait_until(lambda: [group.state for group in control.GetStatus().groups] == ["CREATED"])
    assert stopped.roost("logs", "said").stdout == "said before\n"
    assert "greeter" in stopped.roost("history", "greeter").stdout
    if python != protocol.PYTHON:
        wait_until(lambda: any(f"Python {python}" in a.detail for a in control.GetStatus().actors))
        pytest.skip(f"its actors were pickled on Python {python}, so they cannot be called here")
    with driving(stopped, namespace="stored"):
        greeter = roost.get_actor("greeter").substitute.options(max_task_retries=-1)
        assert roost.get(greeter.remote(who="again")) == "hello again"
        wait_until(lambda: "RUNNING" in [a.status for a in serve.status().applications.values()])
        reply = serve.get_app_handle("default").substitute.remote(who="again")
        assert reply.result() == "serving again"


@pytest.mark.parametrize("command", ["up", "down"])
def test_a_state_dir_of_a_newer_format_is_left_alone(sandbox, command):
    sandbox.state_dir.mkdir()
    files = {"format": str(STATE_DIR_FORMAT + 1), "cluster-id": "later", "spec.pb": "?"}
    for name, text in files.items():
        sandbox.write(f"home/{name}", text)
    file = [sandbox.write("cluster.yaml", CLUSTER_FILE)] if command == "up" else []
    refused = sandbox.roost(command, *file)
    assert (refused.returncode, "is from a newer Roost" in refused.stderr) == (1, True)
    assert {name: (sandbox.state_dir / name).read_text() for name in files} == files


def test_an_actor_that_cannot_be_loaded_dies_and_says_why(start_cluster):
    made = protocol.ActorPayload
    with driving(start_cluster(CLUSTER_FILE)):
        for fields, cause in [
            ({"format": protocol.ACTOR_FORMAT + 1}, "this Roost reads up to"),
            ({"python": "2.7"}, "made on Python 2.7"),
        ]:
            with mock.patch.object(protocol, "ActorPayload", functools.partial(made, **fields)):
                actor = Caller.options(num_cpus=0, max_restarts=-1).remote()
            with pytest.raises(roost.exceptions.ActorDiedError, match=cause):
                roost.get(actor.call.remote(int))
