"""Measures how soon a cluster recovers from faults: `python -m tests.bench.faults [NAME...]`."""

import asyncio
import contextlib
import os
import signal
import statistics
import sys
import time

from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.events_pb2 import Event
from roost.store.cluster_store import ClusterStore
from roost_gcs.retention import Retention
from tests.bench.long_log import start_gcs, write_log
from tests.bench.timing import seconds_of
from tests.support.control_client import Control, cluster_file, shape
from tests.support.redis import running_redis
from tests.support.sandbox import Cluster, Sandbox
from tests.support.waiting import wait_until

ROUNDS = 5
SATURATED_S = 30
NODES, LIVE_ACTORS, EVENTS = 1000, 10_000, 1_000_000
HISTORY_BYTES = 16 * 2**20


@contextlib.contextmanager
def running(worker, *options, **top):
    with contextlib.closing(Cluster()) as cluster:
        cluster.up(cluster_file(worker, **top), *options)
        yield cluster, Control(cluster.address, cluster.token)


def seconds_until(condition):
    return seconds_of(lambda: wait_until(condition, interval_s=0.005))


def show(what, times):
    print(f"{what}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


def failover():
    """Time the change of leader after the GCS is killed."""
    with running({"resources": {"CPU": 1}}, "--gcs-replicas", 2) as (_, control):

        def replicas():
            now = control.status()
            return (
                {each.pid: each.leader for each in now.services if each.role == "gcs"}
                if now
                else {}
            )

        times = []
        for _ in range(ROUNDS):
            wait_until(lambda: len(found := replicas()) == 2 and all(map(is_alive, found)))
            (leader,) = [pid for pid, leads in replicas().items() if leads]
            os.kill(leader, signal.SIGKILL)
            times.append(seconds_until(control.status))
    show("kill -9 of the leader to an answer through the head", times)


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def regroup():
    """Time how soon a group is placed again after its node is killed or frozen.

    The provider notices a raylet that exits, but only missed heartbeats reveal a frozen one.
    """
    worker = {"resources": {"CPU": 1}, "min_workers": 3}
    for what, number in (("kill -9", signal.SIGKILL), ("SIGSTOP", signal.SIGSTOP)):
        with running(worker) as (_, control):
            id, times = control.CreateGroup(bundles=[shape(CPU=1)] * 2).group.id, []
            for _ in range(ROUNDS):
                nodes = wait_until(lambda: len(found := control.workers()) >= 3 and found)
                lost = control.group(id).bundles[0].node_id
                os.kill(next(node.pid for node in nodes if node.id == lost), number)
                times.append(seconds_until(lambda: moved(control.group(id), lost)))  # noqa: B023
        show(f"{what} of a node to its group placed again", times)


def regroup_by_hand():
    """Time how soon a group is placed again after a node that joined by hand is killed.

    No provider knows of such a node, so the GCS must notice that the raylet's stream has ended.
    """
    with running({"resources": {"CPU": 1}}, max_workers=0) as (cluster, control):
        id, times = control.CreateGroup(bundles=[shape(CPU=1)]).group.id, []
        join = "raylet", "--no-detect", "--num-cpus=1"
        cluster.spawn_roost(*join)
        for _ in range(ROUNDS):
            cluster.spawn_roost(*join)
            nodes = wait_until(lambda: len(found := control.workers()) == 2 and found)
            lost = control.group(id).bundles[0].node_id
            os.kill(next(node.pid for node in nodes if node.id == lost), signal.SIGKILL)
            times.append(seconds_until(lambda: moved(control.group(id), lost)))  # noqa: B023
    show("kill -9 of a node joined by hand to its group placed again", times)


def moved(group, lost):
    return group.state == "CREATED" and group.bundles[0].node_id != lost


def saturated():
    """Count the live nodes that are declared dead while every core is busy."""
    script = f"""
import time, roost
@roost.remote
def spin():
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        pass
nothing, until = roost.remote(lambda: None), time.monotonic() + {SATURATED_S}
while time.monotonic() < until:
    roost.get([spin.remote() for _ in range(24)] + [nothing.remote() for _ in range(5000)])
"""
    worker = {"resources": {"CPU": 4}, "min_workers": 4}
    with running(worker) as (cluster, control):
        done = cluster.roost("run", cluster.write("spin.py", script), timeout=10 * SATURATED_S)
        assert done.returncode == 0, done.stderr
        dead = [node for node in control.GetStatus().nodes if node.state == "DEAD"]
    print(
        f"false deaths in {SATURATED_S} s of 16 busy workers on {os.cpu_count()} cores: {len(dead)}"
    )


def recovery():
    """Time a new GCS's start from a long log, and show Redis's memory as that log grows."""
    with running_redis() as url, contextlib.closing(Sandbox()) as sandbox:
        asyncio.run(_recovery(url, sandbox))


async def _recovery(url, sandbox):
    store = await ClusterStore.connect(url, "default")
    marks = 0
    async for count in write_log(store, _history(), EVENTS, Retention(size_bytes=HISTORY_BYTES)):
        if count // 250_000 > marks:
            marks += 1
            used = (
                (await store.redis.command("INFO", "memory")).split(b"used_memory:")[1].split()[0]
            )
            print(f"Redis after {count:,} events: {int(used) / 2**20:.0f} MiB")
    started = time.monotonic()
    control = await start_gcs(store, url, sandbox)
    await asyncio.to_thread(wait_until, lambda: _answers(control))
    print(f"a new GCS process to its first answer: {time.monotonic() - started:.2f} s")
    await store.close()


def _answers(control):
    with contextlib.suppress(Exception):
        return control.Why() is not None


def _history():
    """Yield batches of events: nodes join, and then actors come and go for ever, ten to a batch."""
    nodes = [f"{n:016x}" for n in range(NODES)]
    offers = (types.NodeInfo(id=id, resources={"CPU": 16 * ONE}) for id in nodes)
    yield [Event(spec_applied=NO_FILE.to_proto()), *(Event(node_joined=n) for n in offers)]
    yield [Event(job_started=types.JobSpec(id="job", home_id=nodes[0]))]
    for first in range(1, 10**9, 10):
        yield [event for n in range(first, first + 10) for event in _turnover(n, nodes)]


def _turnover(n, nodes):
    id, cpu = f"a{n:015x}", types.Shape(amounts={"CPU": ONE})
    spec = types.ActorSpec(id=id, job_id="job", home_id=nodes[0], class_name="Worker", shape=cpu)
    spec.payload = os.urandom(40).hex().encode()
    yield Event(actor_created=spec)
    yield Event(lease_granted=events.LeaseGranted(id=n, demand_id=id, node_id=nodes[n % NODES]))
    yield Event(actor_started=events.Subject(id=id))
    if (old := n - LIVE_ACTORS) > 0:
        yield Event(lease_ended=events.LeaseChanged(id=old))
        yield Event(actor_died=events.ActorStopped(id=f"a{old:015x}", cause={"code": "KILLED"}))


def main(names):
    known = {
        each.__name__: each for each in (failover, regroup, regroup_by_hand, saturated, recovery)
    }
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"No measure is named {unknown[0]}: choose from {', '.join(known)}")
    for name in names or known:
        known[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
