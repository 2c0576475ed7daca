"""Tests that work goes on when Redis is emptied, or fails over to a replica that lags."""

import contextlib
import itertools
import os
import shutil
import signal
import threading

import grpc
import pytest
import redis

import roost
from roost.local_cluster.stored_cluster import REDIS_FOLDER
from roost.state_dir.folder import CLUSTER_ID, LOOPBACK, REDIS_URL, StateDir
from tests.chaos.proxy import Proxy
from tests.support.control_client import Control, shape
from tests.support.driving import Caller, cluster_of, driving, script
from tests.support.metrics import samples
from tests.support.sentinel import Replicated
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 1}, worker={"CPU": 4, "worker": 4})
CREATE = """
    import os, roost
    from roost import serve

    @roost.remote(lifetime="detached", namespace="n", max_restarts=-1, max_task_retries=-1)
    class Kept:
        def __init__(self, data):
            self.size = len(data)

        def state(self):
            return os.getpid(), self.size

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    def greet():
        return "hello"

    roost.init()
    running = Kept.options(name="running", resources={"worker": 1}).remote(bytes(10**6))
    roost.get(running.state.remote())
    waiting = Kept.options(name="waiting", resources={"late": 1}).remote(bytes(5))
    roost.get_actor("waiting", "n")
    serve.start(proxy_location="Disabled")
    serve.run(greet.bind(), route_prefix=None)
"""
GREET = "from roost import serve; print(serve.get_app_handle('default').remote().result())"


def pid_of(control, role):
    def find():
        services = status.services if (status := control.status()) else ()
        return [s.pid for s in services if s.role == role and (s.leader or role != "gcs")]

    return wait_until(find)[0]


def node_ids(control):
    return {node.id for node in wait_until(control.status).nodes if node.state == "ALIVE"}


def heals(control):
    with contextlib.suppress(grpc.RpcError):
        return [e for e in control.GetHistory(limit=50_000).events if e.kind == "store_healed"]
    return []


def backups(cluster):
    """Return the keys of the whole backups that are kept for ever, or None if Redis is away."""
    with (
        redis.Redis.from_url(StateDir(cluster.state_dir).stored(REDIS_URL)) as client,
        contextlib.suppress(redis.RedisError),
    ):
        keys = client.keys("*:spare:*")
        found = {key: client.hmget(key, "chunks", "max_restarts") for key in keys}
        return {key for key, (chunks, restarts) in found.items() if chunks and restarts == b"-1"}


def delete_redis(cluster, control):
    """Kill the cluster's own Redis and delete its whole folder, and wait for the heal."""
    before, pid = len(heals(control)), pid_of(control, "redis")
    os.kill(pid, signal.SIGSTOP)
    shutil.rmtree(cluster.state_dir / REDIS_FOLDER)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(heals(control)) > before)


def test_all_that_was_in_an_emptied_redis_comes_back(start_cluster):
    cluster = start_cluster(FILE)
    control = Control(cluster.address, cluster.token)
    created = cluster.run(*script(cluster, CREATE))
    assert created.returncode == 0, created.stderr
    stored = backups(cluster)
    assert len(stored) > 2

    # The actors' creator was the head, so its successor must take its copies from Redis.
    head = next(node for node in control.GetStatus().nodes if node.head)
    os.kill(head.pid, signal.SIGKILL)
    wait_until(lambda: len(now := node_ids(control)) == 2 and head.id not in now)
    gate = cluster.folder / "gate"
    command = ["sh", "-c", 'echo a; until [ -e "$0" ]; do sleep 0.05; done; echo b', str(gate)]
    job = control.SubmitJob(command=command, shape=shape(worker=1)).job
    output = control.ReadJobOutput(job_id=job.id, follow=True)
    cursor = next(output).cursor
    output.cancel()
    assert cluster.run(*script(cluster, GREET)).stdout.split()[-1] == "hello"
    nodes, before_ms = node_ids(control), control.GetStatus().time_ms
    launches = samples(control.GetMetrics().text, "roost_launches_total")
    assert sum(each.value for each in launches)

    for _ in range(2):
        delete_redis(cluster, control)
        wait_until(lambda: backups(cluster) == stored)
    assert node_ids(control) == nodes
    assert samples(control.GetMetrics().text, "roost_launches_total") == launches
    gate.touch()
    rest = list(control.ReadJobOutput(job_id=job.id, after_cursor=cursor, follow=True))
    assert b"".join(each.data for each in rest if not each.stderr) == b"b\n"
    assert b"output may be missing" in b"".join(each.data for each in rest if each.stderr)

    assert cluster.roost("export", "saved").returncode == 0
    for source in ((), ("--log", "saved")):
        told = cluster.roost("history", "--all", *source).stdout
        assert told.count("healed its store, as Redis had come back empty") == 2
    past = control.GetStatus(at={"unix_ms": before_ms})
    assert [each.state for each in past.jobs if each.id == job.id] == ["RUNNING"]

    # Nothing but Redis is left of the state and the backups after this.
    assert cluster.roost("stop").returncode == 0
    cluster.up(FILE)
    cluster.spawn_roost("raylet", "--no-detect", "--resources", '{"CPU": 1, "late": 1}')
    with driving(cluster, namespace="n"):
        for name, size in (("running", 10**6), ("waiting", 5)):
            assert roost.get(roost.get_actor(name).state.remote(), timeout=60)[1] == size
    assert cluster.run(*script(cluster, GREET)).stdout.split()[-1] == "hello"


class GroupLoad(threading.Thread):
    """Creates one group after another, and lists those whose creation was answered."""

    def __init__(self, control):
        super().__init__()
        self.answered, self.stopping, self._control = [], threading.Event(), control

    def run(self):
        for number in itertools.count():
            if self.stopping.wait(0.02):
                return
            with contextlib.suppress(grpc.RpcError):
                self._control.CreateGroup(name=f"g{number}", bundles=[shape(worker=0.001)])
                self.answered.append(f"g{number}")

    def until_more(self):
        count = len(self.answered)
        wait_until(lambda: len(self.answered) > count + 10, timeout_s=60)


def _square(number):
    return number * number


@pytest.mark.parametrize("old_master", ["dies", "goes on taking writes"])
def test_a_failover_to_a_replica_that_lags_loses_nothing(start_cluster, tmp_path, old_master):
    with Replicated() as stack:
        servers = stack.start(tmp_path, sentinels=1)
        wait_until(servers.ready)
        (sentinel,) = servers.sentinels
        # A loaded machine must neither start a failover nor abort one.
        sentinel.client.sentinel_set("main", "down-after-milliseconds", 60_000)
        sentinel.client.sentinel_set("main", "failover-timeout", 60_000)
        to_sentinel = stack.enter_context(contextlib.closing(Proxy(sentinel.port)))
        url = servers.url.replace(f"{LOOPBACK}:{sentinel.port}", to_sentinel.address)
        cluster = start_cluster(FILE, "--gcs-replicas=2", env={REDIS_URL.variable: url})
        stack.callback(cluster.roost, "down")
        control = Control(cluster.address, cluster.token)
        nodes = wait_until(lambda: len(found := node_ids(control)) == 2 and found)
        stack.enter_context(driving(cluster, namespace="n"))
        stack.callback((load := GroupLoad(control)).join)
        stack.callback(load.stopping.set)
        load.start()
        load.until_more()

        # Through the relay the replica's link stays up, though nothing more comes down it.
        relay = stack.enter_context(contextlib.closing(Proxy(servers.master.port)))
        servers.replica.client.replicaof(LOOPBACK, relay.port)
        wait_until(lambda: servers.replica.client.info()["master_link_status"] == "up")
        relay.loses_replies = True
        actor = Caller.options(name="a", lifetime="detached", max_restarts=1).remote()
        pid = roost.get(actor.call.remote(os.getpid), timeout=60)
        load.until_more()
        squares = [
            roost.remote(_square).options(num_cpus=1 + n / 1000).remote(n) for n in range(40)
        ]
        log = f"roost:{{{StateDir(cluster.state_dir).stored(CLUSTER_ID)}}}:log"
        assert servers.replica.client.xlen(log) < servers.master.client.xlen(log) - 10

        if old_master == "dies":
            servers.master.process.kill()
            sentinel.client.sentinel_set("main", "down-after-milliseconds", 300)
        else:
            # The leader is slow to learn of the failover, and Sentinel leaves the old master
            # writable for seconds.
            leader = pid_of(control, "gcs")
            to_sentinel.cut(leader)
            written = servers.master.client.xlen(log)
            sentinel.client.sentinel_failover("main")
            wait_until(lambda: servers.replica.client.keys("*:needed"))
            wait_until(lambda: servers.master.client.xlen(log) > written)
            to_sentinel.mend()
        wait_until(lambda: heals(control), timeout_s=60)
        load.until_more()
        load.stopping.set()
        load.join()
        assert roost.get(squares, timeout=60) == [n * n for n in range(40)]

        # The next leader has only what is in the new master.
        leader = pid_of(control, "gcs")
        os.kill(leader, signal.SIGKILL)
        wait_until(lambda: pid_of(control, "gcs") != leader)
        assert {group.name for group in wait_until(control.status).groups} >= set(load.answered)
        assert node_ids(control) == nodes
        assert roost.get(roost.get_actor("a").call.remote(os.getpid), timeout=60) == pid
        wait_until(lambda: servers.replica.client.keys("*:spare:*"))
