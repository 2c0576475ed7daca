"""Tests that a raylet's memory for users' values stays near the store's cap, whoever is slow."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import roost
from roost import protocol as p
from roost.sdk.client import runtime
from roost.sdk.client.refs import ObjectRef
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    node_id,
    raylet_pid,
    stored_blobs,
    until_exists,
)
from tests.support.joining import join_node, on
from tests.support.waiting import wait_until

# Together they are 135 MB.
COUNT, SIZE_BYTES = 1500, 90_000
MOST_GROWTH_BYTES = 64 * 2**20


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}), env={"ROOST_OBJECT_STORE_MEMORY": "2Mi"})


@pytest.fixture(autouse=True)
def job(cluster):
    with driving(cluster):
        yield
    wait_until(lambda: not stored_blobs(cluster))


def peak_growth(pid):
    """Give a function that returns how far the process's memory has risen since, at its highest."""

    def peak_bytes():
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = psutil.Process(pid).memory_info().rss
    return lambda: peak_bytes() - before


def payload(number):
    return number.to_bytes(2) * (SIZE_BYTES // 2)


def number_in(data, ref):
    return int.from_bytes(data[-2:]) + ref


@pytest.mark.parametrize("kind", ["tasks", "calls"])
def test_queued_arguments_wait_on_disk(cluster, tmp_path, kind):
    target = call if kind == "tasks" else Caller.remote().call
    growths = [
        peak_growth(raylet_pid(cluster, node_id())),
        peak_growth(roost.get(target.remote(os.getpid))),
    ]
    target.remote(until_exists, tmp_path / "go")
    one = roost.put(1)
    refs = [target.remote(number_in, payload(n), one) for n in range(COUNT)]
    wait_until(lambda: len(stored_blobs(cluster)) > 0.9 * COUNT)
    (tmp_path / "go").touch()
    assert roost.get(refs) == [*range(1, COUNT + 1)]
    assert max(growth() for growth in growths) < MOST_GROWTH_BYTES


def test_a_process_that_does_not_read_costs_no_copy_of_what_it_asked_for(cluster, tmp_path):
    def make():
        until_exists(tmp_path / "go")
        return payload(7)

    def read(refs):
        roost.wait(refs, timeout=0)
        (tmp_path / "asked").touch()
        return set(roost.get(refs)) == {payload(7)}

    growth, reader = peak_growth(raylet_pid(cluster, node_id())), Caller.remote()
    pid = roost.get(reader.call.remote(os.getpid))
    refs = [call.remote(make) for _ in range(COUNT)]
    is_right = reader.call.remote(read, refs)
    wait_until((tmp_path / "asked").exists)
    os.kill(pid, signal.SIGSTOP)
    (tmp_path / "go").touch()
    roost.get(call.remote(lambda *_: None, refs[-1]))
    os.kill(pid, signal.SIGCONT)
    assert roost.get(is_right)
    assert growth() < MOST_GROWTH_BYTES


@pytest.mark.parametrize("gather", [list, None], ids=["returned", "yielded"])
def test_one_tasks_many_results_do_not_travel_as_one_message(cluster, gather):
    def yielded():
        yield from map(payload, range(COUNT))

    growth = peak_growth(raylet_pid(cluster, node_id()))
    make = (lambda: gather(yielded())) if gather else yielded
    refs = roost.remote(num_returns=COUNT)(make).remote()
    assert roost.get([refs[0], refs[-1]]) == [payload(0), payload(COUNT - 1)]
    assert growth() < MOST_GROWTH_BYTES


def test_spilled_arguments_and_values_reach_another_node(cluster, sandbox):
    node = join_node(cluster, sandbox)
    actor, one = Caller.options(**on(node)).remote(), roost.put(1)
    values = [roost.put(payload(n)) for n in range(100)]
    refs = [
        actor.call.remote(number_in, data, one) for data in (*values, *map(payload, range(100)))
    ]
    assert roost.get(refs) == [*range(1, 101)] * 2


def test_many_blobs_are_copied_a_few_at_a_time(cluster, sandbox):
    node = join_node(cluster, sandbox)
    refs = [call.options(**on(node)).remote(bytes, 2**20) for _ in range(200)]
    roost.wait(refs, num_returns=len(refs), fetch_local=False)
    growths = [peak_growth(pid) for pid in (node.pid, raylet_pid(cluster, node_id()))]
    roost.wait(refs, num_returns=len(refs))
    assert max(growth() for growth in growths) < MOST_GROWTH_BYTES


def test_a_fault_in_a_handler_is_an_error_for_its_asker_alone():
    session = runtime.session()
    with pytest.raises(ValueError, match="a fault in the raylet"):
        session.ask(p.CallGcs(b"\xff"))
    with pytest.raises(ValueError, match="only a raylet may ask"):
        session.ask(p.FindCopies(""))
    unknown = ObjectRef(session.new_id(), session, is_new=True)
    broken, later = (ObjectRef(session.new_id(), session, is_new=True) for _ in range(2))
    task = p.Task(broken._id, "broken", b"\xff", 1, b"", (), (), code=later._id)
    session.send(p.Put(later._id, p.Value()), p.Submit(task), p.Cancel(later._id, False, False))
    for ref in (unknown, broken):
        with pytest.raises(roost.exceptions.RayError, match="a fault in the raylet"):
            roost.get(ref, timeout=30)
    assert roost.get(call.remote(int, 1)) == 1
