"""Tests which GCS heals a Redis that has lost data, and what the log's followers make of it.

The first tests run bare GCS processes, which share no state directory and so know only what Redis
tells them. The others run one replica in this process, so that a heal can be stopped at a step.
"""

import asyncio
import contextlib
import signal
import socket
import sys

import grpc
import pytest
import redis

from roost.core.model.states import NodeState
from roost.core.state.cluster import State
from roost.history.export_file import ExportFile, export
from roost.history.story import history
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import AutoscalerReport, NodeReport, Report
from roost.internal.types_pb2 import JobSpec, NodeInfo
from roost.state_dir.folder import LOOPBACK, StateDir
from roost.store import positions, service_list
from roost.store.actor_backups import ActorBackupStore
from roost.store.cluster_store import ClusterStore
from roost.store.healing import LogWriter
from roost.store.leadership import leader_address, needed_position
from roost.store.log import Log
from roost.store.log_errors import Superseded
from roost.store.outages import NoLeader, Outage
from roost.store.positions import Continuity, Position
from roost.system.clock import Clock
from roost.system.errors import Unavailable
from roost.v1.control_plane_pb2 import GetHistoryRequest
from roost_gcs import healer, roll_call
from roost_gcs.healer import SKIPPED_LEASES
from roost_gcs.history.live_log import LiveLog
from roost_gcs.replica import GcsReplica
from roost_supervisor.ports import free_port
from tests.support.control_client import Control, shape
from tests.support.redis import RestartableRedis
from tests.support.waiting import wait_until

ID, TOKEN = "test", "token"


@pytest.fixture
def server(tmp_path):
    server = RestartableRedis(tmp_path / "redis")
    yield server
    server.kill()


class Gcs:
    """One GCS process, with a client of it."""

    def __init__(self, sandbox, server):
        port, self._server = free_port(LOOPBACK, 0), server
        self.address, self.log = f"{LOOPBACK}:{port}", sandbox.folder / f"gcs-{port}.log"
        env = {"ROOST_REDIS_URL": server.url, "ROOST_TOKEN": TOKEN, "ROOST_CLUSTER_ID": ID}
        with self.log.open("w") as log:
            self.process = sandbox.spawn(
                sys.executable, "-m", "roost_gcs", f"--port={port}", env=env, stderr=log
            )

    def groups(self):
        """Return the names of the groups, or None unless this GCS leads."""
        with self.control() as control:
            status = control.status()
        return status and {group.name for group in status.groups}

    def create(self, name):
        wait_until(lambda: self.groups() is not None)
        with self.control() as control:
            control.CreateGroup(bundles=[shape(CPU=1)], name=name)

    def heals(self):
        return self.log.read_text().count("which is stored again")

    def _expiries(self):
        """Return when each of its entries in the list of services expires."""
        with redis.Redis.from_url(self._server.url) as client:
            entries = client.zrange(f"roost:{{{ID}}}:services", 0, -1, withscores=True)
        return [expiry for entry, expiry in entries if self.address.encode() in entry]

    def until_it_has_caught_up(self):
        """Wait for over a second of its work, in which it reads the log and the list of others."""
        first_ms = max(wait_until(self._expiries))
        wait_until(lambda: max(self._expiries(), default=0) > first_ms + 1500)

    def send(self, number):
        self.process.send_signal(number)

    @contextlib.contextmanager
    def control(self):
        control = Control(self.address, TOKEN)
        with control.channel:
            yield control


@pytest.fixture
def pair(sandbox, server):
    """Give a leader, and a standby that has all that the leader has: the group `first`."""
    leader = Gcs(sandbox, server)
    leader.create("first")
    standby = Gcs(sandbox, server)
    standby.until_it_has_caught_up()
    yield leader, standby
    for each in (leader, standby):
        each.process.kill()
        print(each.log.read_text())


def has_key(server, name):
    with redis.Redis.from_url(server.url) as client:
        return client.exists(f"roost:{{{ID}}}:{name}")


def test_a_standby_that_lags_and_is_back_first_waits_for_the_leader(pair, server):
    leader, standby = pair
    standby.send(signal.SIGSTOP)
    # Its read that was under way may still bring it the first of these.
    leader.create("second")
    leader.create("third")
    leader.send(signal.SIGSTOP)
    server.restart_with(None)
    standby.send(signal.SIGCONT)
    wait_until(lambda: has_key(server, "needed"))
    leader.send(signal.SIGCONT)
    assert wait_until(leader.groups) == {"first", "second", "third"}
    assert (leader.heals(), standby.heals()) == (1, 0)

    standby.until_it_has_caught_up()
    leader.process.kill()
    assert wait_until(standby.groups) == {"first", "second", "third"}


def test_a_standby_heals_if_the_leader_dies_with_redis_though_a_new_gcs_is_there_first(
    pair, server, sandbox
):
    leader, standby = pair
    standby.send(signal.SIGSTOP)
    leader.process.kill()
    server.restart_with(None)
    new = Gcs(sandbox, server)
    # With no raylet and no state directory to warn it, the new one begins a log of its own.
    assert wait_until(lambda: new.groups() is not None)
    standby.send(signal.SIGCONT)
    wait_until(lambda: {"first"} in (standby.groups(), new.groups()))
    assert (standby.heals(), new.heals()) == (1, 0)


def test_an_old_leader_that_wakes_to_a_redis_with_its_own_epoch_writes_nothing(pair, server):
    old, new = pair
    old.send(signal.SIGSTOP)
    as_the_old_one_left_it = server.copy_data()
    new.create("second")
    new.send(signal.SIGSTOP)
    server.restart_with(as_the_old_one_left_it)
    old.send(signal.SIGCONT)
    wait_until(lambda: has_key(server, f"answer:{old.address}"))
    with pytest.raises(grpc.RpcError), old.control() as control:
        control.CreateGroup(bundles=[shape(CPU=1)], name="stale")
    new.send(signal.SIGCONT)
    assert wait_until(new.groups) == {"first", "second"}
    assert (old.heals(), new.heals()) == (0, 1)


def test_a_leader_that_wakes_after_a_standby_has_healed_gives_up_its_own_state(pair, server):
    old, new = pair
    new.send(signal.SIGSTOP)
    for name in ("perhaps read", "lost"):
        old.create(name)
    old.send(signal.SIGSTOP)
    server.restart_with(None)
    new.send(signal.SIGCONT)
    new.create("after")
    kept = new.groups()
    old.send(signal.SIGCONT)
    wait_until(lambda: "a newer leader went on without" in old.log.read_text())
    new.process.kill()
    assert wait_until(old.groups) == kept >= {"first", "after"}
    assert "lost" not in kept and (old.heals(), new.heals()) == (0, 1)


class Replica:
    """One replica in this process, and a raylet's reports and notices by hand."""

    def __init__(self, server, folder):
        self.store = ClusterStore(server.url, ID)
        self.log, self._folder = Log(self.store), folder
        self._tasks, self._reports = [], 0

    def start(self):
        async def set_leading(_):
            pass

        self.gcs = GcsReplica(self.store, "here", StateDir(self._folder), set_leading)
        self.running = self.spawn(self.gcs.run())

    def spawn(self, work):
        self._tasks.append(asyncio.ensure_future(work))
        return self._tasks[-1]

    async def stop(self, *tasks):
        for task in tasks or self._tasks:
            task.cancel()
        await asyncio.wait(tasks or self._tasks)

    async def submit(self, id):
        """Submit a job, again and again until a leader has answered."""
        job = JobSpec(id=f"{id:04x}", command=["true"])
        while True:
            with contextlib.suppress(Exception):
                return await self.gcs.leader.call(Call(start_job=job))
            assert not self.running.done(), self.running.result()
            await asyncio.sleep(0.02)

    async def report(self, applied=None):
        """Keep reporting as the node `n`, which has applied the notices `applied`."""
        while True:
            self._reports += 1
            node = NodeReport(info=NodeInfo(id="n", resources={"CPU": 10**9}), number=self._reports)
            if applied:
                node.applied_sequence, node.applied_epoch = applied.sequence, applied.epoch
            with contextlib.suppress(Unavailable):
                await self.store.send_report(Report(node=node))
            await asyncio.sleep(0.05)

    async def stored_state(self):
        state = await self.log.start()
        await self.log.catch_up(state)
        return state

    async def outage(self):
        try:
            await leader_address(self.store)
        except Outage as outage:
            return outage


@pytest.fixture
async def replica(server, tmp_path, monkeypatch):
    for name in ("_SHORTEST_S", "_SHORTEST_WITHOUT_STATE_S"):
        monkeypatch.setattr(f"roost_gcs.roll_call.{name}", 0.2)
    monkeypatch.setattr("roost_gcs.replica._REMEMBER_EVERY_S", 0.05)
    replica = Replica(server, tmp_path)
    yield replica
    await replica.stop()
    await replica.store.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := await condition()):
            await asyncio.sleep(0.02)
    return found


async def next_with_a_lease(notices):
    while True:
        batch = await anext(notices)
        if any(notice.HasField("lease") for notice in batch.notices):
            return batch


async def test_notices_that_were_not_read_come_once_and_in_order(replica, server):
    replica.start()
    replica.spawn(replica.report())
    notices = replica.store.follow_node("n")
    assert (await anext(notices)).notices[0].node.state == NodeState.ALIVE
    for id in range(3):
        await replica.submit(id)
    server.restart_with(None)
    await replica.submit(3)
    leases = []
    async with asyncio.timeout(30):
        while len(leases) < 4:
            leases += [each.lease for each in (await anext(notices)).notices if each.lease.id]
    assert [(each.id, each.demand_id) for each in leases] == [(n + 1, f"{n:04x}") for n in range(4)]


async def test_a_long_log_is_healed_from_a_snapshot_though_redis_is_lost_again_halfway(
    replica, server, monkeypatch, tmp_path
):
    monkeypatch.setenv("ROOST_HISTORY_SIZE", "64Ki")
    monkeypatch.setattr("roost_gcs.log_copy.RECENT_MS", 0)
    monkeypatch.setattr("roost.store.healing._ENTRIES_PER_WRITE", 1)
    replica.start()
    # Thousands of callers that retry would leave the election no turn on the event loop.
    await replica.submit(0)
    await asyncio.gather(*map(replica.submit, range(1, 2000)))

    async def copy_is_trimmed():
        return replica.gcs._copy.base.info.sequence

    await until(copy_is_trimmed)
    await replica.submit(2000)
    flush, seen = LogWriter.flush, []

    async def lose_again(writer):
        await flush(writer)
        if not seen:
            seen.append(await replica.outage())
            server.restart_with(None)

    monkeypatch.setattr(LogWriter, "flush", lose_again)
    server.restart_with(None)
    await replica.submit(2001)
    assert isinstance(seen[0], NoLeader), "a leader was named while half of the log was back"
    await replica.stop()
    assert len((await replica.stored_state()).jobs.live) == 2002
    assert (await replica.log.first()).sequence > 1

    def told_by_an_export():
        with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
            patch.setattr("os.getppid", lambda: 0)
            store = ClusterStore(server.url, ID)
            (tmp_path / "export").write_bytes(b"".join(export(LiveLog(Log(store), runner, 0))))
            runner.run(store.close())
        return history(ExportFile(tmp_path / "export"), GetHistoryRequest(limit=10_000)).events

    (line,) = [e for e in await asyncio.to_thread(told_by_an_export) if e.kind == "store_healed"]
    assert "Redis had come back empty" in line.description and "gap" in line.detail


async def test_the_copy_is_not_trimmed_under_a_heal(replica, server, monkeypatch):
    monkeypatch.setenv("ROOST_HISTORY_SIZE", "4Ki")
    replica.start()
    copy, count = replica.gcs._copy, 0
    while len(copy._snapshots) < 2:
        await replica.submit(count)
        count += 1
    delete_log = healer.delete_log

    async def delete_as_a_trim_falls_due(*arguments):
        await delete_log(*arguments)
        monkeypatch.setattr("roost_gcs.log_copy.RECENT_MS", 0)
        await copy.follow_snapshots(replica.log)

    monkeypatch.setattr(healer, "delete_log", delete_as_a_trim_falls_due)
    server.restart_with(None)
    await replica.submit(count)
    await replica.stop()
    assert len((await replica.stored_state()).jobs.live) == count + 1


async def test_lost_backups_are_expected_from_the_moment_that_a_healer_is_named(
    replica, server, monkeypatch
):
    replica.start()
    await replica.submit(0)
    finish_healing, expected = healer.finish_healing, []

    async def finish_and_ask(*arguments):
        await finish_healing(*arguments)
        expected.append(await ActorBackupStore(replica.store).may_come_back())

    monkeypatch.setattr(healer, "finish_healing", finish_and_ask)
    server.restart_with(None)
    await replica.submit(1)
    assert expected == [True]


def test_a_lost_list_of_services_is_filled_before_a_roll_call_can_end():
    assert service_list._ANNOUNCE_EVERY_S < roll_call._SHORTEST_S


async def test_a_paused_replica_is_waited_for_while_the_autoscaler_has_read_further(
    server, monkeypatch
):
    for name in ("_SHORTEST_S", "_SHORTEST_WITHOUT_STATE_S", "_REPLICAS_TIMEOUT_S"):
        monkeypatch.setattr(roll_call, name, 0)
    monkeypatch.setattr(roll_call, "_PROBE_EVERY_S", 0)
    monkeypatch.setattr(roll_call, "_CONNECT_TIMEOUT_S", 30)
    behind, level = Position(1, 4), Position(1, 5)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((store := ClusterStore(server.url, ID)).close)
        paused = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        call = roll_call.RollCall(store, "here", [f"{LOOPBACK}:{paused.getsockname()[1]}"])
        await call.poll(behind)
        heartbeat = AutoscalerReport(applied_epoch=1, applied_sequence=5)
        await store.send_report(Report(autoscaler=heartbeat))
        await call.poll(behind)
        assert call.is_over(State(), level) and not call.is_over(State(), behind)
        paused.close()
        await call.poll(behind)
        assert call.is_over(State(), behind)


async def test_half_a_heal_is_not_taken_for_the_state_once_the_healer_has_died(
    replica, server, monkeypatch
):
    monkeypatch.setattr("roost.store.healing._ENTRIES_PER_WRITE", 1)
    replica.start()
    for id in range(3):
        await replica.submit(id)
    flush = LogWriter.flush

    async def die(writer):
        await flush(writer)
        replica.running.cancel()
        await asyncio.sleep(60)

    monkeypatch.setattr(LogWriter, "flush", die)
    server.restart_with(None)
    await asyncio.wait([replica.running])
    replica.start()

    async def is_declared():
        return "Redis has lost data: its log ends at 1" in str(await replica.outage())

    await until(is_declared)
    assert await replica.log.end() == 1


async def test_a_batch_whose_append_was_never_answered_is_kept_if_a_raylet_has_read_it(
    replica, server, monkeypatch
):
    replica.start()
    reporting = replica.spawn(replica.report())
    notices = replica.store.follow_node("n")
    await anext(notices)
    append, read = Log.append, []

    async def lose_the_reply_and_the_data(log, batch, *rest):
        stored = await append(log, batch, *rest)
        if read or not any(event.HasField("lease_granted") for event in batch.events):
            return stored
        read.append(await next_with_a_lease(notices))
        await replica.stop(reporting)
        server.restart_with(None)
        replica.spawn(replica.report(read[-1]))
        raise Unavailable("Redis does not answer")

    monkeypatch.setattr(Log, "append", lose_the_reply_and_the_data)
    await replica.submit(1)
    (batch, *_) = await replica.log.read(read[-1].sequence - 1)
    assert batch.epoch == read[-1].epoch and batch.events[0].job_started.id == "0001"


async def test_a_new_gcs_does_not_lead_on_a_short_log_while_a_raylet_knows_better(replica, server):
    replica.start()
    reporting = replica.spawn(replica.report())
    notices = replica.store.follow_node("n")
    await anext(notices)
    short = server.copy_data()
    await replica.submit(1)
    applied = await next_with_a_lease(notices)
    await replica.stop(replica.running, reporting)
    whole = server.copy_data()
    server.restart_with(short)
    replica.spawn(replica.report(applied))
    replica.start()

    async def is_declared():
        return "Redis has lost data" in str(await replica.outage())

    await until(is_declared)
    assert await replica.log.end() < applied.sequence
    server.restart_with(whole)
    await replica.submit(2)
    assert not await needed_position(replica.store)


async def test_followers_that_were_away_and_know_of_lost_batches_give_them_up(
    replica, server, monkeypatch
):
    monkeypatch.setattr("roost_gcs.roll_call._NODES_TIMEOUT_S", 0.2)
    replica.start()
    reporting = replica.spawn(replica.report())
    notices, batches = replica.store.follow_node("n"), replica.log.follow(0)
    await anext(notices)
    short = server.copy_data()
    await replica.submit(1)
    applied = await next_with_a_lease(notices)
    await anext(batches)
    await replica.stop(replica.running, reporting)
    server.restart_with(short)
    replica.start()
    await replica.submit(2)
    assert list((await replica.stored_state()).leases) == [SKIPPED_LEASES + 1]
    with pytest.raises(Superseded):
        await anext(batches)
    (death,) = (await anext(notices)).notices
    assert (death.node.state, death.node.cause.code) == (NodeState.DEAD, Cause.FORGOTTEN)
    # Its report leaves out the new lease, whose batch has a number that it claims to have applied.
    replica.spawn(replica.report(applied))
    for id in range(3, 8):
        await replica.submit(id)
        await asyncio.sleep(0.05)
    assert SKIPPED_LEASES + 1 in (await replica.stored_state()).leases


async def test_an_idle_follower_reads_whole_batches_only_once_for_each_leader(replica, monkeypatch):
    store, standing, asked = replica.store, positions.standing, []

    async def count(*arguments):
        asked.append(arguments)
        return await standing(*arguments)

    replica.start()
    await replica.submit(1)
    await replica.stop()
    last = await replica.log.last()
    monkeypatch.setattr(positions, "standing", count)
    follower = Continuity(store.redis, store.key, Position.of, Position(last.epoch, last.sequence))
    for later_leaders in range(3):
        assert await follower.accepts([]) and await follower.accepts([])
        assert len(asked) == later_leaders
        await store.redis.command("INCR", store.key("epoch"))
    await store.redis.command("DEL", store.key("log"))
    assert not await follower.accepts([])


def test_a_clock_is_not_set_back_by_the_reading_in_a_redis_that_is_behind():
    clock = Clock()
    for read_us in (3_000_000_000, 1_000_000_000):
        clock.follow(f"{read_us} 0 elsewhere leader")
    assert clock.now_us() >= 3_000_000_000
