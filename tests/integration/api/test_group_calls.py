"""Tests that groups created and removed without waiting behave as if each call had waited."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import roost
from roost import exceptions
from roost.sdk.client import group_order, runtime
from roost.util import placement_group, placement_group_table, remove_placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tests.support.driving import call, cluster_of, driving, is_all_free
from tests.support.waiting import wait_until

SLOT = [{"slot": 1, "CPU": 0.001}]
LOWER_LIMIT = """
import sys
if "roost_gcs" in sys.orig_argv:
    from roost.core.decide import demand_limits
    demand_limits.MAX_PENDING = 300
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(LOWER_LIMIT)
    file = cluster_of({"CPU": 2, "slot": 200})
    return start_module_cluster(file, env={"PYTHONPATH": str(folder)})


@pytest.fixture
def job(cluster, monkeypatch):
    # Cached answers must not expire here, or a test could pass only because one had.
    monkeypatch.setattr(group_order, "FRESH_S", 60)
    monkeypatch.setattr(group_order, "OVERDUE_S", 60)
    with driving(cluster):
        wait_until(is_all_free)
        remove_placement_group(placement_group(SLOT))
        yield


@contextlib.contextmanager
def gcs_paused(cluster):
    (pid,) = (each["pid"] for each in cluster.status()["services"] if each["role"] == "gcs")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def task_in(group):
    strategy = PlacementGroupSchedulingStrategy(group)
    return call.options(num_cpus=0.001, scheduling_strategy=strategy)


def test_calls_need_no_answer_and_keep_their_order(cluster, job):
    with gcs_paused(cluster):
        groups = [placement_group(SLOT) for _ in range(250)]
        for group in groups[:50]:
            remove_placement_group(group)
    assert [group.wait(30) for group in groups] == [False] * 50 + [True] * 200
    assert "slot" not in roost.available_resources()


def test_more_calls_than_may_be_unanswered(job, monkeypatch):
    monkeypatch.setattr(group_order, "MAX_UNANSWERED", 3)
    groups = [placement_group(SLOT) for _ in range(201)]
    assert all(group.wait(30) for group in groups[:200])
    assert not groups[200].wait(0)


def test_a_task_does_not_overtake_its_groups_calls(cluster, job):
    with ThreadPoolExecutor() as pool:
        with gcs_paused(cluster):
            kept, removed = placement_group(SLOT), placement_group(SLOT)
            remove_placement_group(removed)
            submitted = pool.submit(lambda: [task_in(g).remote(int) for g in (kept, removed)])
            with pytest.raises(TimeoutError):
                submitted.result(0.1)
        runs, fails = submitted.result()
    assert roost.get(runs) == 0
    with pytest.raises(exceptions.TaskPlacementGroupRemoved):
        roost.get(fails)


def test_a_call_that_waits_holds_up_no_other_thread(cluster, job):
    actor = roost.remote(type("Echo", (), {"echo": lambda self: 7})).remote()
    assert roost.get(actor.echo.remote()) == 7
    questions = runtime.session()._questions
    with ThreadPoolExecutor() as pool, gcs_paused(cluster):
        named = pool.submit(placement_group, SLOT, name="slow")
        wait_until(lambda: questions)
        assert pool.submit(lambda: roost.get(actor.echo.remote())).result(30) == 7
        assert not named.done()


def test_an_overdue_call_holds_up_only_what_has_to_do_with_its_group(cluster, job, monkeypatch):
    monkeypatch.setattr(group_order, "OVERDUE_S", 0.01)
    actor = roost.remote(type("Echo", (), {"echo": lambda self, value: value})).remote()
    assert roost.get(actor.echo.remote(7)) == 7
    with ThreadPoolExecutor(8) as pool:
        with gcs_paused(cluster):
            kept, removed = placement_group(SLOT), placement_group(SLOT)
            remove_placement_group(removed)
            watcher = pool.submit(lambda: (kept.ready(), roost.get(actor.echo.remote(7))))
            assert watcher.result(30)[1] == 7
            assert roost.get(roost.put(7)) == 7
            held = [
                pool.submit(lambda: task_in(kept).remote(int)),
                pool.submit(lambda: actor.echo.remote(kept)),
                pool.submit(roost.put, [kept]),
                pool.submit(lambda: (placement_group(SLOT), actor.echo.remote(7))),
                pool.submit(lambda: task_in(removed).remote(int)),
            ]
            assert not wait(held, 0.2).done
        assert roost.get([each.result() for each in held[:3]]) == [0, kept, [kept]]
    with pytest.raises(exceptions.TaskPlacementGroupRemoved):
        roost.get(held[-1].result())


def test_more_urgent_work_does_not_take_the_room_of_an_earlier_group(cluster, job, monkeypatch):
    monkeypatch.setattr(group_order, "OVERDUE_S", 0.01)
    everything = [{"slot": 200}]
    urgent_actor = roost.remote(resources={"slot": 200}, priority=5)(type("Urgent", (), {}))
    for ask in (lambda: placement_group(everything, priority=5), urgent_actor.remote):
        remove_placement_group(placement_group(everything))
        with ThreadPoolExecutor() as pool:
            with gcs_paused(cluster):
                first, second = placement_group(everything), pool.submit(ask)
                with pytest.raises(TimeoutError):
                    second.result(0.1)
            later = second.result()
        assert first.wait(30)
        (remove_placement_group if isinstance(later, type(first)) else roost.kill)(later)
        remove_placement_group(first)
        wait_until(is_all_free)


def test_a_group_that_a_task_returns_is_known(job):
    def make():
        return [placement_group([{"slot": 1, "CPU": 0.001}]) for _ in range(100)][-1]

    assert roost.get(task_in(roost.get(call.remote(make))).remote(int)) == 0


def test_wait_sees_a_removal_by_another_process_or_handle(job):
    group = placement_group(SLOT)
    roost.get(call.remote(remove_placement_group, group))
    assert not group.wait(30)
    group = placement_group(SLOT)
    remove_placement_group(roost.get(group.ready()))
    assert not group.wait(30)
    assert placement_group_table(group)["state"] == "REMOVED"


def test_a_taken_name_raises_though_its_like_was_placed(job):
    placement_group(SLOT, name="one")
    with pytest.raises(ValueError, match="taken"):
        placement_group(SLOT, name="one")


def test_at_the_limit_a_refusal_is_raised_or_told(job, capfd):
    with pytest.raises(ValueError, match="waiting already"):
        for _ in range(301):
            placement_group([{"slot": 201}])
    assert not placement_group(SLOT).wait(30)
    assert "was refused, and counts as removed: 300 actors" in capfd.readouterr().err
    with pytest.raises(ValueError, match="waiting already"):
        placement_group(SLOT)
