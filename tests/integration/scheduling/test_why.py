"""Tests `roost.why`, and the reasons that a driver is told unasked, on a real cluster."""

import psutil
import pytest

import roost
from roost.exceptions import ImpossibleError
from roost.util import placement_group
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    node_id,
    raylet_pid,
    reason_of,
    script,
    until_exists,
)
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}, worker={"CPU": 1, "licence": 1}))


def test_waiting_work_has_a_reason_from_the_moment_it_is_submitted(cluster):
    with driving(cluster):
        for cpus in range(5, 25):
            assert roost.why(call.options(num_cpus=cpus).remote(int))
            assert roost.why(Caller.options(num_cpus=cpus).remote().call.remote(int))
            assert roost.why(placement_group([{"CPU": cpus}]))
        assert roost.why(roost.put(1)) is None


def test_a_question_that_overtakes_the_report_of_its_task_is_asked_again(cluster):
    with driving(cluster):
        reasons = [reason_of(call.options(num_cpus=cpus).remote(int)) for cpus in range(5, 25)]
    # On a busy machine, a report may be later than the last try.
    assert reasons.count("NO_NODE_TYPE") >= 18


def test_a_task_gives_its_inputs_reason_on_any_node(cluster):
    with driving(cluster):
        misspelt = call.options(resources={"license": 1}).remote(int)
        dependent = call.remote(abs, misspelt)
        wait_until(lambda: reason_of(misspelt) == "NO_NODE_TYPE")
        elsewhere = call.options(resources={"licence": 1})
        found = roost.get(elsewhere.remote(lambda refs: roost.why(refs[0]), [dependent]))
        assert (found.reason, found.outlook) == ("WAITING_FOR_INPUT", "never")
        assert "NO_NODE_TYPE" in found.detail
        assert "licence" in found.detail + found.fix


def test_only_the_tasks_that_do_not_run_have_a_reason(cluster, tmp_path):
    with driving(cluster):
        refs = [call.remote(until_exists, tmp_path / "go") for _ in range(4)]
        wait_until(lambda: list(map(reason_of, refs)) == [None, None, "BUSY", "BUSY"])
        (tmp_path / "go").touch()
        roost.get(refs)
        assert not any(map(roost.why, refs))


def test_a_task_whose_worker_has_not_started_says_so(cluster):
    with driving(cluster):
        (fork_server,) = psutil.Process(raylet_pid(cluster, node_id())).children()
        fork_server.suspend()
        try:
            ref = call.options(label_selector={"ray.io/node-id": node_id()}).remote(int)
            wait_until(lambda: "a worker is starting" in roost.why(ref).detail)
            assert reason_of(ref) == "STARTING"
        finally:
            fork_server.resume()
        assert roost.get(ref) == 0


def test_fail_impossible_raises_one_typed_error_and_withdraws_the_demand(cluster):
    with driving(cluster, fail_impossible=True):
        actor, group = Caller.options(num_gpus=999).remote(), placement_group([{"GPU": 999}])
        member = {"placement_group": group, "num_cpus": 0, "num_gpus": 1}
        elsewhere = call.options(resources={"licence": 1})
        for submit in (
            lambda: call.options(num_gpus=999).remote(int),
            lambda: actor.call.remote(int),
            group.ready,
            lambda: call.options(**member).remote(int),
            lambda: Caller.options(**member).remote().call.remote(int),
            lambda: elsewhere.remote(lambda: roost.get(actor.call.remote(int))),
            lambda: elsewhere.remote(lambda: roost.get(call.options(num_gpus=999).remote(int))),
        ):
            with pytest.raises(ImpossibleError, match="GPU") as caught:
                roost.get(submit(), timeout=30)
            assert caught.value.reason == "NO_NODE_TYPE"
            assert caught.value.fix
        with pytest.raises(ImpossibleError):
            group.wait(30)
        wait_until(lambda: not cluster.status()["waiting"])
        assert roost.get(call.remote(abs, -1)) == 1


def test_a_sleeping_driver_is_told_once_of_what_can_never_run_and_later_of_what_is_queued(cluster):
    source = """
        import time, roost

        @roost.remote
        def nap():
            time.sleep(600)

        @roost.remote(num_gpus=999)
        class Huge:
            pass

        @roost.remote(num_cpus=0)
        class Slow:
            def nap(self):
                time.sleep(600)

        slow = Slow.remote()
        roost.get(slow.__ray_ready__.remote())
        calls = [slow.nap.remote() for _ in range(3)]
        queued = [nap.remote() for _ in range(3)]
        actors = [Huge.remote() for _ in range(3)]
        time.sleep(600)
    """
    driver = cluster.spawn(*script(cluster, source))
    (never, never_fix), *later = (
        (driver.stderr.readline(), driver.stderr.readline()) for _ in "abc"
    )
    (behind, _), (queued, queued_fix) = sorted(later)
    driver.kill()
    assert never.startswith("roost: actor Huge is waiting. NO_NODE_TYPE: ")
    assert queued.startswith("roost: task nap is waiting. BUSY: ")
    assert behind.startswith("roost: task Slow.nap is waiting. BEHIND_CALL: ")
    assert never_fix.startswith("  Fix: ")
    assert queued_fix.startswith("  Fix: ")
    assert driver.stderr.read() == ""
