"""Tests that a cluster keeps within Redis' `maxmemory`, and that work can be ended when it is full.

The cluster's user in Redis may not run CONFIG, as on a managed service.
"""

import os
import signal
import sys
from urllib.parse import urlsplit

import grpc
import pytest
import redis

import roost
from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from roost_gcs.memory.keeper import NEW_WORK_BYTES
from tests.support.control_client import Control, shape
from tests.support.driving import Caller, call, cluster_of, driving, reason_of
from tests.support.waiting import wait_until

MIB = 2**20
FILE = cluster_of({"CPU": 1}, worker={"CPU": 1})
PRINTS_FOR_EVER = [sys.executable, "-c", "while True: print('x' * 20_000)"]


@pytest.fixture
def admin(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def start_on(admin, redis_url, start_cluster):
    """Give a function that starts a cluster whose user lacks CONFIG and any other commands."""

    def start(*forbidden):
        rules = "on", ">secret", "~*", "&*", "+@all", "-config", *(f"-{c}" for c in forbidden)
        admin.execute_command("ACL", "SETUSER", "roost", *rules)
        url = f"redis://roost:secret@127.0.0.1:{urlsplit(redis_url).port}"
        cluster = start_cluster(FILE, env={"ROOST_REDIS_URL": url})
        return cluster, Control(cluster.address, cluster.token)

    return start


def used_bytes(admin):
    """Return the memory that counts towards `maxmemory`, less the clients' buffers."""
    memory = admin.info("memory")
    passing_bytes = memory["mem_not_counted_for_evict"] + memory["mem_clients_normal"]
    return memory["used_memory"] - passing_bytes


def roosts_bytes(admin):
    return sum(admin.memory_usage(key, samples=0) or 0 for key in admin.scan_iter("roost:*"))


def overfill(admin):
    """Store so much under another program's key that nothing which Roost frees is enough."""
    admin.config_set("maxmemory", 0)
    admin.setrange("foreign", 24 * MIB, "x")
    admin.config_set("maxmemory", 16 * MIB)


def churn(control, count):
    """Log about 30 KiB for each count, and leave the state no larger."""
    for number in range(count):
        shapes = [{"shape": shape(**{f"{os.urandom(20).hex()}{number}": 1})} for _ in range(500)]
        control.RequestResources(shapes=shapes)
    control.RequestResources()


def output_of(control, job):
    return [reply.data for reply in control.ReadJobOutput(job_id=job.id)]


def is_cut(control, job):
    return any(b"were cut here" in data for data in output_of(control, job))


def succeeds(control, job):
    return list(control.ReadJobOutput(job_id=job.id, follow=True))[-1].job.state == "SUCCEEDED"


def runs_a_job(control):
    return succeeds(control, control.SubmitJob(command=["true"], shape=shape(CPU=1)).job)


def test_output_and_history_follow_a_limit_that_is_set_while_they_grow(admin, start_on):
    cluster, control = start_on()
    began_ms = control.GetStatus().kept_since_ms
    quiet = control.SubmitJob(command=["echo", "kept"]).job
    churn(control, 100)
    admin.config_set("maxmemory", 12 * MIB)
    loud = control.SubmitJob(command=PRINTS_FOR_EVER).job
    wait_until(lambda: is_cut(control, loud))
    wait_until(lambda: control.GetStatus().kept_since_ms > began_ms)
    churn(control, 100)
    wait_until(lambda: roosts_bytes(admin) < 4 * MIB)
    assert runs_a_job(control)
    assert output_of(control, quiet)[0] == b"kept\n"
    assert cluster.json("cancel", loud.id)["state"] == "CANCELLED"
    assert "were cut here" in cluster.roost("logs", loud.id).stderr


@pytest.mark.parametrize("forbidden", [(), ("info",)], ids=["with INFO", "without"])
def test_old_output_makes_room_for_other_keys_and_a_backup_stays(admin, start_on, forbidden):
    cluster, control = start_on(*forbidden)
    admin.config_set("maxmemory", 64 * MIB)
    with driving(cluster):
        actor = Caller.options(lifetime="detached", max_restarts=1).remote()
        roost.get(actor.call.remote(os.getpid))
    (backup,) = admin.keys("roost:*:spare:*")
    job = control.SubmitJob(command=["head", "-c", str(3 * MIB), "/dev/zero"]).job
    assert succeeds(control, job) and not is_cut(control, job)

    # Redis pads the key itself. Sending 20 MiB would leave a query buffer of that size as well.
    admin.setrange("foreign", 20 * MIB, "x")
    admin.config_set("maxmemory", used_bytes(admin) - MIB)
    wait_until(lambda: is_cut(control, job))
    assert runs_a_job(control)
    assert admin.exists("foreign", backup) == 2


def test_work_can_be_ended_and_says_why_it_waits_while_nothing_can_be_freed(admin, start_on):
    cluster, control = start_on()
    loud = control.SubmitJob(command=PRINTS_FOR_EVER, shape=shape(CPU=1)).job
    admin.config_set("maxmemory", 16 * MIB)
    wait_until(lambda: output_of(control, loud)[0])
    overfill(admin)
    (gcs,) = process_records.running(StateDir(cluster.state_dir), "gcs")
    gcs.signal(signal.SIGKILL)
    wait_until(lambda: not gcs.alive and control.status())

    waiting = control.SubmitJob(command=["true"], shape=shape(CPU=1)).job
    (why,) = cluster.json("why", waiting.id)["waiting"]
    assert why["reason"] == "STORE_FULL" and "other programs' keys" in why["fix"]
    assert cluster.json("cancel", loud.id)["state"] == "CANCELLED"
    wait_until(lambda: all(node.available["CPU"] == 1 for node in control.GetStatus().nodes))
    with driving(cluster):
        task = call.remote(abs, -1)
        actor = Caller.options(lifetime="detached", max_restarts=1).remote()
        wait_until(lambda: reason_of(task) == reason_of(actor) == "STORE_FULL")
        admin.delete("foreign")
        assert roost.get([task, actor.call.remote(abs, -2)]) == [1, 2]
        assert admin.keys("roost:*:spare:*")
    assert succeeds(control, waiting)
    assert cluster.status()["store_full"] == ""

    overfill(admin)
    wait_until(lambda: "is full, so no work is placed" in cluster.roost("status").stdout)
    probe = control.SubmitJob(command=["true"], shape=shape(CPU=5)).job
    wait_until(lambda: control.reasons() == ["STORE_FULL"])
    before_bytes = roosts_bytes(admin)
    with pytest.raises(grpc.RpcError, match="STORE_FULL"):
        churn(control, 100)
    assert roosts_bytes(admin) < before_bytes + 2 * NEW_WORK_BYTES
    assert cluster.json("cancel", probe.id)["state"] == "CANCELLED"
    assert cluster.json("stop") == {"stopped": True}
    cluster.up(FILE)
    assert cluster.json("down") == {"stopped": True}
    assert admin.keys() == [b"foreign"]
