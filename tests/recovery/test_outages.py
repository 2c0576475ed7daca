"""Tests that a full disk, an orderly stop and a fault in the core are each reported as such."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from structlog.testing import capture_logs

from roost.core.decide.calls import on_call
from roost.core.model.errors import Refused
from roost.core.model.shapes import Shape
from roost.core.model.spec import NO_FILE
from roost.internal.calls_pb2 import Call
from roost.internal.types_pb2 import JobSpec
from roost.state_dir.folder import StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark
from roost.store.leadership import take_leadership
from roost_gcs.leader import Leader
from roost_gcs.log_copy import LogCopy
from roost_gcs.retention import Retention
from tests.support.driving import cluster_of
from tests.support.waiting import wait_until

OWN_MOUNTS = "unshare", "--map-root-user", "--mount"
FILLS_THE_DISK = """
    import contextlib, itertools, os, subprocess, sys, urllib.error, urllib.request
    from pathlib import Path
    import roost

    def command(*words):
        return subprocess.run(
            [sys.executable, "-m", "roost_cli", *words], capture_output=True, text=True
        )

    home = Path(os.environ["ROOST_HOME"])
    home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "none", home], check=True)
    assert command("up", "cluster.yaml").returncode == 0
    try:
        roost.init()
        with contextlib.suppress(OSError), open(home / "filler", "wb", 0) as filler:
            while True:
                filler.write(bytes(4096))
        task = roost.remote(lambda: "done")
        for step in itertools.count(1):
            ref = task.options(num_cpus=step / 10_000).remote()
            if not roost.wait([ref], timeout=0.5)[0]:
                reason = roost.why(ref)
                if reason and reason.reason == "STORE_FULL":
                    break
        assert reason.outlook == "stuck" and str(home) in reason.detail, reason
        words = f"STORE_FULL: {reason.detail}. Fix: {reason.fix}"
        assert words in command("why").stderr
        request = urllib.request.Request(
            (home / "dashboard-url").read_text() + "/api/status",
            headers={"authorization": "Bearer " + (home / "token").read_text()},
        )
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            assert words in error.read().decode()
            print("named")
        (home / "filler").unlink()
        print(roost.get(ref))
    finally:
        command("down")
"""


def test_a_full_disk_is_named_and_work_goes_on_once_there_is_space(sandbox):
    if not shutil.which("unshare") or subprocess.run([*OWN_MOUNTS, "true"]).returncode:
        pytest.skip("it needs user namespaces, for a small file system")
    sandbox.write("cluster.yaml", cluster_of({"CPU": 1}))
    done = sandbox.run(*OWN_MOUNTS, sys.executable, "-c", textwrap.dedent(FILLS_THE_DISK))
    assert done.stdout.split() == ["named", "done"], done.stderr


def test_a_raylet_that_is_stopped_in_order_is_not_said_to_be_preempted(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 0}))
    raylet = cluster.spawn_roost("raylet", "--no-detect", "--num-cpus=1")
    (node,) = wait_until(lambda: [each for each in cluster.status()["nodes"] if not each["head"]])
    # Paused, it gets both signals at once, as it may from `roost down`.
    for number in (signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT):
        os.kill(node["pid"], number)
    assert "preempted" not in raylet.communicate()[1]
    wait_until(lambda: "its raylet shut down" in cluster.roost("history").stdout)


async def test_a_call_that_the_core_fails_on_is_refused_and_its_turn_goes_on(
    redis_url, tmp_path, monkeypatch
):
    def faulty(turn, call):
        on_call(turn, call)
        if call.start_job.name == "poison":
            raise KeyError("after it has changed the state")

    monkeypatch.setattr("roost.core.decide.on_call", faulty)
    async with contextlib.aclosing(_leading(redis_url, tmp_path)) as leaders:
        leader, names = await anext(leaders), ("before", "poison", "after")
        jobs = (JobSpec(id=name.encode().hex(), name=name, command=["true"]) for name in names)
        calls = (leader.call(Call(start_job=job)) for job in jobs)
        before, poison, after = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(poison, Refused) and poison.code == "INTERNAL"
        assert (before.job.name, after.job.name) == ("before", "after")
        status = await leader.read(lambda reader: reader.status())
        assert sorted(job.name for job in status.jobs) == ["after", "before"]


async def test_a_fault_in_the_words_is_logged_once_and_the_reason_keeps_its_code(
    redis_url, tmp_path, monkeypatch
):
    def faulty(explainer, reason):
        raise KeyError("no words")

    def logged_codes(reader):
        return [reason.code for job in reader.state.jobs.live.values() for reason in job.reasons]

    monkeypatch.setattr("roost.core.explain.explainer.Explainer.wording", faulty)
    async with contextlib.aclosing(_leading(redis_url, tmp_path)) as leaders, asyncio.timeout(30):
        leader, shape = await anext(leaders), Shape.parse({"disk": 1}).to_proto()
        with capture_logs() as logs:
            for count in (1, 2):
                job = JobSpec(id=f"0{count}", command=["true"], shape=shape)
                await leader.call(Call(start_job=job))
                while await leader.read(logged_codes) != ["NO_NODE_TYPE"] * count:
                    await asyncio.sleep(0.02)
    [logged] = [entry for entry in logs if entry["event"] == "cannot put a reason into words"]
    assert logged["exc_info"].args == ("no words",)


async def test_a_fault_in_describing_an_event_does_not_end_the_term(
    redis_url, tmp_path, monkeypatch
):
    def faulty(event):
        raise KeyError("no words")

    monkeypatch.setattr("roost_gcs.leader.describe", faulty)
    monkeypatch.setattr("roost_gcs.leader._LOGGED_EVENTS", ("job_started",))
    async with contextlib.aclosing(_leading(redis_url, tmp_path)) as leaders, asyncio.timeout(30):
        leader = await anext(leaders)
        with capture_logs() as logs:
            for id in ("01", "02"):
                answer = await leader.call(Call(start_job=JobSpec(id=id, command=["true"])))
                assert answer.job.id == id
    assert [entry["exc_info"].args for entry in logs if "exc_info" in entry] == [("no words",)]


async def _leading(redis_url, folder):
    store = await ClusterStore.connect(redis_url, "test")
    leadership, mark = await take_leadership(store, "here"), HighWaterMark("test", StateDir(folder))
    leader = Leader(store, store, LogCopy(), leadership, mark, Retention())
    running = asyncio.create_task(leader.run(NO_FILE))
    try:
        yield leader
    finally:
        running.cancel()
        await asyncio.wait([running])
        await store.close()
