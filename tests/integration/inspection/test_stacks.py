"""Tests `roost stack` on one real cluster of two nodes."""

import asyncio
import ctypes
import os
import subprocess
import sys
import threading
import time

import grpc
import psutil
import pytest

import roost
from roost.core.model.quantities import ONE
from roost.core.views.lookup import Subject, SubjectKind
from roost.internal.raylet_pb2 import NodeStacksRequest
from roost.protocol.stack_merging import merged
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from roost_gcs.stacks import gather, targets
from roost_raylet.inspection import outside_stacks
from tests.support import sample_history
from tests.support.control_client import Control
from tests.support.driving import Caller, call, cluster_of, driving
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 8}, far={"far": 8, "CPU": 8}))
    cluster.control = Control(cluster.address, cluster.token)
    return cluster


@pytest.fixture
def job_id(cluster):
    with driving(cluster, by="grpc"):
        yield roost.get_runtime_context().get_job_id()


def functions(stacks):
    """Return the names of the calls in some stacks, without Roost's own."""
    frames = (frame for stack in stacks for frame in stack.frames if not frame.internal)
    return {frame.function.rpartition(".")[2] for frame in frames}


def until_in(cluster, id, *wanted):
    """Return the processes of a subject, once these functions are all in their stacks."""

    def found():
        try:
            processes = cluster.control.GetStacks(id=id).processes
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.NOT_FOUND
            return None
        stacks = [stack for each in processes for stack in (*each.threads, *each.coroutines)]
        return set(wanted) <= functions(stacks) and processes

    return wait_until(found)


def sleep_with_a_secret():
    password = "hunter" + "2"
    time.sleep(600 + len(password))


def keep_the_gil():
    ctypes.PyDLL(None).sleep(600)


def test_a_job_shows_its_driver_and_its_work_on_every_node(cluster, job_id):
    near = [call.options(name="near").remote(sleep_with_a_secret) for _ in range(2)]
    far = call.options(name="far", resources={"far": 1}).remote(keep_the_gil)
    for ref in near:
        assert len(until_in(cluster, ref.hex(), "sleep_with_a_secret")) == 1
    driver, *tasks = until_in(cluster, job_id, "sleep_with_a_secret", "keep_the_gil")
    assert (driver.kind, driver.pid) == ("driver", os.getpid())
    assert "until_in" in functions(driver.threads[:1])
    assert sorted(each.name for each in tasks) == ["far", "near", "near"]
    assert len({each.node_id for each in tasks}) == 2
    (stuck,) = until_in(cluster, far.hex(), "keep_the_gil")
    assert stuck.threads[0].holds_gil
    assert stuck.pid in [each.pid for each in until_in(cluster, stuck.node_id, "keep_the_gil")]

    page = cluster.roost("stack", "near").stdout
    assert (page.count("task near, pid="), page.count("sleep_with_a_secret")) == (2, 1)
    assert "TaskExecutor" not in page
    whole = str(cluster.json("stack", "near"))
    assert "TaskExecutor.execute" in whole
    assert "hunter2" not in whole


def test_a_holder_is_named_by_all_the_functions_that_it_runs(cluster, job_id):
    _refs = [call.options(name=name).remote(sleep_with_a_secret) for name in ("load", "fit", "fit")]

    def holders():
        nodes = cluster.control.GetStatus().nodes
        return [(x.name, len(x.pids)) for node in nodes for x in node.holders if x.job_id == job_id]

    wait_until(lambda: holders() == [("fit and load", 3)])


def test_a_stopped_actor_and_its_children_are_read_and_it_stays_stopped(cluster, job_id):
    def start_children():
        source = "import time\ndef load_batches(): time.sleep(600)\nload_batches()"
        for words in ([sys.executable, "-c", source], ["sleep", "600"]):
            subprocess.Popen(words)
        threading.Event().wait()

    group = roost.util.placement_group([{"CPU": 1}], name="gang")
    inside = PlacementGroupSchedulingStrategy(group)
    actor = Caller.options(name="parent", scheduling_strategy=inside).remote()
    actor.call.remote(start_children)
    wait_until(lambda: len(until_in(cluster, "parent", "start_children", "load_batches")) == 3)
    worker = psutil.Process(until_in(cluster, "Caller.call", "start_children")[0].pid)
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    parent, *children = until_in(cluster, group.id.hex(), "start_children", "load_batches")
    assert parent.stopped
    assert worker.status() == psutil.STATUS_STOPPED
    assert [each.parent_pid for each in children] == [worker.pid] * 2
    assert {each.error for each in children} == {"", "it runs sleep, and not Python"}
    assert [each.name for child in children for each in child.threads] == ["MainThread"]
    for alias in ("gang", group.id.hex()[:10]):
        assert cluster.control.GetStacks(id=alias).processes[0].pid == worker.pid


def test_an_async_actor_shows_where_its_coroutines_wait(cluster, job_id):
    @roost.remote
    class Feed:
        async def next_rows(self):
            yield await asyncio.Event().wait()

        async def read(self):
            async for _ in self.next_rows():
                pass

    feed = Feed.remote()
    _reads = [feed.read.remote() for _ in range(3)]

    def counts():
        (process,) = until_in(cluster, "Feed", "read", "next_rows")
        return [stack.count for stack in process.coroutines]

    wait_until(lambda: counts() == [3])


def test_a_submitted_command_that_is_a_driver_is_shown_once(cluster):
    source = "import roost, time\nroost.init()\ndef train(): time.sleep(600)\ntrain()"
    job = cluster.control.SubmitJob(name="sent", command=[sys.executable, "-c", source]).job
    # The first answer may be to a question from before the driver had attached.
    until_in(cluster, "sent", "train")
    wait_until(lambda: cluster.control.GetStacks(id="sent").processes[0].kind == "driver")
    (process,) = until_in(cluster, "sent", "train")
    assert (process.kind, process.job_id) == ("driver", job.id)
    wait_until(lambda: process.pid in [each.pid for each in cluster.control.GetStatus().jobs])
    cluster.control.CancelJob(job_id=job.id)
    wait_until(lambda: not cluster.control.GetStacks(id="sent").processes)
    assert "Nothing runs for sent" in cluster.roost("stack", "sent").stdout


def test_actors_that_may_run_a_function_do_not_count_against_the_limit(monkeypatch):
    monkeypatch.setattr(targets, "_MAX_LEASES", 1)
    virtual = sample_history.cluster_of(w={"resources": {"CPU": 1}, "max_workers": 0})
    virtual.join("n", {"GPU": 3 * ONE})
    for name in "abc":
        virtual.actor(name, {"GPU": 1})
    virtual.wait(1)
    requests, omitted = targets.targets_of(virtual.state, Subject(SubjectKind.FUNCTION, "step", ()))
    assert ([len(each.leases) for each in requests.values()], omitted) == ([3], 0)


async def test_a_node_that_does_not_answer_is_named(monkeypatch):
    silent = await asyncio.start_server(lambda *ends: held.append(ends), "127.0.0.1")
    held, address = [], f"127.0.0.1:{silent.sockets[0].getsockname()[1]}"
    monkeypatch.setattr(gather, "_TIMEOUT_S", 0.1)
    (node,) = (await gather._ask("n", address, NodeStacksRequest(), "token")).unanswered
    assert (node.node_id, f"{address} did not answer" in node.error) == ("n", True)
    for _, writer in held:
        writer.close()
    silent.close()


async def test_a_refused_read_says_what_it_needs(tmp_path, monkeypatch):
    spy = tmp_path / "py-spy"
    spy.write_text("#!/bin/sh\necho 'Permission Denied: Try running again' >&2; exit 1")
    spy.chmod(0o755)
    monkeypatch.setattr(outside_stacks, "_py_spy", lambda: str(spy))
    with pytest.raises(outside_stacks.StacksUnreadable, match=r"ptrace_scope.*SYS_PTRACE"):
        await outside_stacks.read_stacks(os.getpid())


def test_deep_and_many_stacks_are_cut():
    deep = [("f", "\udc80.py", line) for line in range(1000)]
    first, *rest = merged([("main", deep, False), *(("t", [site], False) for site in deep)])
    assert [line for _, _, line, _ in first.frames] == [*range(30), *range(930, 1000)]
    assert (first.omitted_frames, len(rest), first.frames[0][1]) == (900, 99, "\\udc80.py")
