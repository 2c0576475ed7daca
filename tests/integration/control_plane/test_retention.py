"""Tests snapshots, trimming, and the budget for jobs' output, on a real Redis."""

import asyncio
import signal
import threading

import pytest

from roost.core.decide import decide
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import NO_FILE
from roost.core.snapshot import SNAPSHOT_FORMAT
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call, Floor
from roost.internal.events_pb2 import Batch
from roost.internal.snapshot_pb2 import Snapshot, SnapshotInfo
from roost.local_cluster import process_records
from roost.state_dir.folder import CLUSTER_ID, LOG_MARK, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark
from roost.store.leadership import leader_address, resign, take_leadership
from roost.store.log import LOG_FORMAT, Log, pack
from roost.store.log_errors import Fenced, Trimmed
from roost.store.positions import Position
from roost.system.errors import ClusterError
from roost_gcs.leader import Leader
from roost_gcs.log_copy import LogCopy
from roost_gcs.retention import Retention
from roost_gcs.snapshotter import Snapshotter
from roost_gcs.waiting_calls import Caller
from roost_supervisor.stored_log import check_is_whole
from tests.support.control_client import Control, cluster_file, shape
from tests.support.waiting import wait_until

HOUR_MS = 3_600_000


@pytest.fixture
async def store(redis_url):
    store = await ClusterStore.connect(redis_url, "test")
    yield store
    await store.close()


async def lead(store, retention, batches, step_ms=1):
    """Return a leader's state after this many batches."""
    log, state, leadership = Log(store), State(), await take_leadership(store, "here")
    snapshots = Snapshotter(log, leadership.epoch, retention)
    for n in range(batches):
        call = Call(request_resources=Floor(cpus=n)) if n else Call(apply_spec=NO_FILE.to_proto())
        events = decide(state, [call], n * step_ms).events
        batch = Batch(
            format=LOG_FORMAT, sequence=n + 1, epoch=1, time_ms=state.time_ms, events=events
        )
        await snapshots.after_append(state, await log.append(batch, {}))
    await resign(store, leadership)
    return state


async def recovered(log):
    await log.catch_up(state := await log.start())
    return state


async def test_history_stays_within_its_size_and_the_state_is_whole(store):
    state, log = await lead(store, Retention(size_bytes=8192), 1500), Log(store)
    first, snapshots = await log.first(), await log.snapshots()
    kept = sum(batch.ByteSize() for batch in await log.read(first.sequence))
    assert 4096 < kept + sum(each.stored_bytes for each in snapshots) < 8192 * 5 / 4
    assert len(await store.redis.command("KEYS", store.key("snapshot:*"))) == len(snapshots)
    assert first.sequence == snapshots[0].sequence
    assert await recovered(log) == state
    with pytest.raises(Trimmed, match=f"kept from batch {first.sequence}"):
        await log.read(0)


async def test_history_is_kept_for_its_time_and_not_much_longer(store):
    state = await lead(store, Retention(duration_ms=24 * HOUR_MS), 200, step_ms=HOUR_MS)
    first = await Log(store).first()
    assert 24 <= (state.time_ms - first.time_ms) / HOUR_MS <= 30
    assert (await Log(store).start(by_ms=first.time_ms + 1)).sequence == first.sequence


async def test_a_damaged_snapshot_gives_way_to_the_one_before(store):
    state, log = await lead(store, Retention(size_bytes=8192), 300), Log(store)
    last = (await log.snapshots())[-1]
    await store.redis.command("SETRANGE", store.key(f"snapshot:{last.sequence}"), 20, "damage")
    assert await recovered(log) == state


async def test_a_replaced_leader_neither_stores_nor_trims(store):
    await lead(store, Retention(size_bytes=8192), 100)
    await take_leadership(store, "new")
    with pytest.raises(Fenced):
        await Log(store).store_snapshot(1, SnapshotInfo(sequence=100), b"")
    with pytest.raises(Fenced):
        await Log(store).trim(1, SnapshotInfo(sequence=100))


async def test_a_snapshot_from_a_later_format_is_refused(store):
    epoch = (await take_leadership(store, "here")).epoch
    await Log(store).append(Batch(sequence=1, epoch=epoch), {})
    later = pack(Snapshot(format=SNAPSHOT_FORMAT + 1))
    await Log(store).store_snapshot(epoch, SnapshotInfo(sequence=1), later)
    with pytest.raises(ClusterError, match="this Roost reads up to"):
        await Log(store).start()


@pytest.mark.parametrize("mark", ["test 9", "test 9 1"], ids=["without an epoch", "with one"])
async def test_a_state_dir_shows_that_the_log_was_longer(store, redis_url, tmp_path, mark):
    (state_dir := StateDir(tmp_path)).store(CLUSTER_ID, "test")
    state_dir.store(LOG_MARK, mark)
    await lead(store, Retention(), 8)
    with pytest.raises(ClusterError, match="ends at 8, and had reached 9"):
        await asyncio.to_thread(check_is_whole, state_dir, redis_url)
    assert await take_leadership(store, "one that does not know", Position(1, 8)) is None
    with pytest.raises(ClusterError, match="Redis has lost data"):
        await leader_address(store)


async def test_a_slow_snapshot_and_a_full_inbox_do_not_cost_the_lead(store, tmp_path, monkeypatch):
    begun, may_end = threading.Event(), threading.Event()

    def slow_pack(snapshot):
        begun.set()
        may_end.wait(30)
        return pack(snapshot)

    async def flood():
        for cpus in range(10_000):
            await leader.submit(Caller(lambda _: None), [Call(request_resources=Floor(cpus=cpus))])

    monkeypatch.setattr("roost_gcs.snapshotter.pack", slow_pack)
    leadership, mark = (
        await take_leadership(store, "here"),
        HighWaterMark("test", StateDir(tmp_path)),
    )
    leader = Leader(store, store, LogCopy(), leadership, mark, Retention(size_bytes=4096))
    tasks = [asyncio.create_task(each) for each in (leader.run(NO_FILE), flood())]
    try:
        assert await asyncio.to_thread(begun.wait, 30)
        async with asyncio.timeout(10):
            for _ in range(3):
                await resign(store, leadership)
                while not await store.redis.command("EXISTS", store.key("leader")):
                    await asyncio.sleep(0.02)
        assert await leader_address(store) == "here"
    finally:
        may_end.set()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@pytest.mark.parametrize(("name", "value"), [("DAYS", "0"), ("DAYS", "week"), ("SIZE", "256")])
def test_a_bad_retention_is_refused_by_name(monkeypatch, name, value):
    monkeypatch.setenv(f"ROOST_HISTORY_{name}", value)
    with pytest.raises(InvalidInput, match=f"ROOST_HISTORY_{name}"):
        Retention.from_environment()


def test_followers_that_the_trimming_has_passed_start_again_from_a_snapshot(start_cluster):
    file = cluster_file({"resources": {"CPU": 1}})
    cluster = start_cluster(file, "--gcs-replicas", 2, env={"ROOST_HISTORY_SIZE": "4Ki"})
    control = Control(cluster.address, cluster.token)
    (leading,) = [each.pid for each in control.GetStatus().services if each.leader]
    services = process_records.running(StateDir(cluster.state_dir), "gcs", "autoscaler")
    followers = [process for process in services if process.pid != leading]
    for process in followers:
        process.signal(signal.SIGSTOP)
    for n in range(150):
        control.RequestResources(shapes=[{"shape": shape(**{f"unknown{n}": 1})}])
    group = control.CreateGroup(bundles=[shape(CPU=1)]).group
    for process in services:
        process.signal(signal.SIGCONT if process in followers else signal.SIGKILL)
    wait_until(lambda: (now := control.status()) and now.groups[0].state == "CREATED")
    assert [each.id for each in control.GetStatus().groups] == [group.id]
