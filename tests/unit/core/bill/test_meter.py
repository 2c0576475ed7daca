"""Tests the bill: each rule on a small case, and all of them against a brute-force sum."""

import contextlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from roost.core.bill.meter import JOINED_BY_HAND, Meter
from roost.core.fold import apply_batch
from roost.core.model.errors import Refused
from roost.core.model.quantities import ONE
from roost.core.model.spec import QueueSpec
from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.internal import types_pb2 as types
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Report
from tests.integration.stored_data.stored_fixtures import read_log
from tests.simulator.run import simulated_log
from tests.unit.core.bill.sums import DOLLAR_A_SECOND, HOUR_S, per_second, priced_cluster, sums_of

STORED_LOGS = sorted((Path(__file__).parents[3] / "fixtures").glob("format-*/*/"))


def bill_of(log, until_ms):
    meter = Meter(State())
    for batch in log:
        meter.apply(batch)
    return meter.bill(until_ms)


def during(cluster, seconds):
    """Let time pass, and return the bill for just that time."""
    cluster.wait(0)
    before = bill_of(cluster.log, cluster.now_ms)
    cluster.wait(seconds)
    bill = bill_of(cluster.log, cluster.now_ms)
    bill.add(before, -1)
    return bill


def costs(bill):
    named = {payer.name: spend.cost for payer, spend in bill.by_job().items()}
    return pytest.approx({**named, "idle": bill.idle.cost}, abs=1e-6)


def with_one_node(**resources):
    """Return a cluster with one running worker, which costs a dollar a second."""
    node_type = {"resources": resources, "min_workers": 1, "max_workers": 1}
    cluster = priced_cluster(w=node_type | DOLLAR_A_SECOND)
    cluster.wait(10)
    return cluster


def reprice(cluster, name, **changes):
    spec = cluster.state.spec
    changed = (replace(each, **changes) if each.name == name else each for each in spec.node_types)
    cluster.apply(replace(spec, node_types=tuple(changed)))


def test_an_instance_is_paid_from_its_launch_until_it_has_ended():
    cluster = priced_cluster(w={"resources": {"GPU": 2}, "max_workers": 1} | DOLLAR_A_SECOND)
    cluster.provider.cannot_terminate.append("w-1")
    cluster.actor("trainer", {"GPU": 1})
    starting = during(cluster, 10)
    assert costs(starting) == {"idle": 10}
    assert starting.idle.gpu_hours == pytest.approx(20 / HOUR_S)
    cluster.drain("w-1")
    assert costs(during(cluster, 4)) == {"main": 2, "idle": 2}
    cluster.kill("trainer")
    assert costs(during(cluster, 3)) == {"idle": 3}
    cluster.provider.vanish("w-1")
    assert costs(during(cluster, 3)) == {"idle": 0}


def test_a_new_price_counts_from_when_it_is_applied_unless_the_machine_changes():
    cluster = with_one_node(CPU=1)
    reprice(cluster, "w", price_micros=2 * HOUR_S * 10**6)
    cluster.wait(5)
    assert bill_of(cluster.log, cluster.now_ms).total.cost == 10 + 2 * 5
    cluster.autoscaler_runs = False
    reprice(cluster, "w", price_micros=1, node_config_json='{"larger": true}')
    assert during(cluster, 5).total.cost == 2 * 5


def test_a_job_pays_for_its_largest_share_and_the_shares_never_pass_the_price():
    cluster = with_one_node(CPU=8, GPU=4)
    cluster.actor("a", {"CPU": 1, "GPU": 1}, job="train")
    cluster.actor("b", {"CPU": 1, "GPU": 2}, job="train")
    cluster.actor("holds-nothing", job="watch")
    assert costs(during(cluster, 12)) == {"train": 9, "idle": 3}
    cluster.tasks("parse", {"CPU": 1}, count=6, job="etl")
    bill = during(cluster, 12)
    assert costs(bill) == {"train": 6, "etl": 6, "idle": 0}
    assert (bill.total.gpu_hours, bill.idle.gpu_hours) == (48 / HOUR_S, 12 / HOUR_S)


def test_work_with_no_resources_pays_for_a_node_that_it_alone_keeps_up():
    cluster = priced_cluster(w={"resources": {"CPU": 4}, "max_workers": 1} | DOLLAR_A_SECOND)
    cluster.actor("cache", job="a")
    cluster.wait(10)
    assert costs(during(cluster, 4)) == {"a": 4, "idle": 0}
    cluster.actor("watch", job="b")
    assert costs(during(cluster, 4)) == {"a": 2, "b": 2, "idle": 0}
    cluster.actor("work", {"CPU": 1}, job="c")
    assert costs(during(cluster, 4)) == {"c": 1, "idle": 3}
    cluster.kill("work")
    reprice(cluster, "w", min_workers=1)
    assert costs(during(cluster, 4)) == {"idle": 4}


def test_a_blocked_task_does_not_pay_for_the_cpu_that_it_lends():
    cluster = with_one_node(CPU=1, GPU=4)
    cluster.tasks("outer", {"CPU": 1, "GPU": 1})
    cluster.tasks("never", {"CPU": 64})
    assert costs(during(cluster, 4)) == {"main": 4, "idle": 0}
    cluster.block("outer", on=["never"])
    assert costs(during(cluster, 4)) == {"main": 1, "idle": 3}


def test_a_group_pays_for_its_bundles_and_the_work_in_them_pays_nothing():
    cluster = with_one_node(CPU=4)
    cluster.group("ring", [{"CPU": 1}] * 2, job="owner")
    assert costs(during(cluster, 4)) == {"owner": 2, "idle": 2}
    cluster.actor("member", {"CPU": 1}, inside="ring", job="owner")
    cluster.actor("guest", {"CPU": 1}, inside="ring", job="other")
    assert costs(during(cluster, 4)) == {"owner": 2, "idle": 2}


def test_a_submitted_job_includes_its_drivers():
    cluster = with_one_node(CPU=4)
    cluster.submit("nightly", {"CPU": 1})
    cluster.wait(1)
    cluster.actor("helper", {"CPU": 2}, job=cluster.job("driver", parent="nightly"))
    assert costs(during(cluster, 4)) == {"nightly": 3, "idle": 1}


def test_detached_work_pays_by_name_for_itself_and_what_it_creates():
    cluster = with_one_node(CPU=10)
    cluster.actor("cache", {"CPU": 1}, detached=True)
    for id in "ab":
        spec = types.ActorSpec(id=id, name=f"shop/Model#replica-1-{id}", detached=True)
        spec.job_id, spec.home_id, spec.shape.amounts["CPU"] = "main", "head", ONE
        cluster.call(create_actor=spec)
    cluster.tasks("refill", {"CPU": 1}, job="cache")
    bundles = [types.Shape(amounts={"CPU": 2 * ONE})]
    for id, name in (("g1", "shop/Model#replica-c"), ("g2", "")):
        group = types.GroupSpec(id=id, name=name, bundles=bundles, strategy="PACK")
        cluster.call(create_group=group)
    cluster.exit()
    assert costs(during(cluster, 10)) == {"cache": 2, "shop/Model": 4, "group g2": 2, "idle": 2}


def test_a_queue_pays_for_its_jobs_and_for_what_they_leave_behind():
    cluster = with_one_node(CPU=8)
    cluster.apply(replace(cluster.state.spec, queues=(QueueSpec("prod"),)))
    cluster.actor("a", {"CPU": 1}, job=cluster.job("first", queue="prod"), detached=True)
    cluster.group("b", [{"CPU": 2}], job=cluster.job("second", queue="prod"))
    cluster.tasks("c", {"CPU": 1})
    cluster.exit("first")
    by_queue = during(cluster, 8).by_queue()
    assert {name: spend.cost for name, spend in by_queue.items()} == {"prod": 3, "default": 1}


def test_a_revoked_lease_in_a_snapshot_is_still_its_jobs():
    cluster = with_one_node(CPU=2)
    cluster.tasks("slow", {"CPU": 1}, job="etl")
    cluster.wait(1)
    cluster.cancel("etl")
    assert cluster.state.revoked
    bill = Meter(restore(capture(cluster.state))).bill(cluster.now_ms + 2000)
    assert costs(bill) == {"etl": 1, "idle": 1}


def test_nodes_with_no_price_are_counted_as_such():
    cluster = with_one_node(CPU=1)
    cluster.join("own", {"GPU": 2 * ONE}, node_type="w")
    cluster.actor("guest", {"GPU": 1})
    bill = during(cluster, 36)
    spend = bill.by_type()[JOINED_BY_HAND]
    assert (spend.cost, spend.gpu_hours, spend.unpriced_node_hours) == (0, 0.01, 0.005)
    unpriced = {name for name, each in bill.idle_by_type().items() if each.unpriced_nodes}
    assert unpriced == {JOINED_BY_HAND, "head"}


def test_a_stopped_cluster_costs_nothing_until_it_is_resumed():
    node_type = {"resources": {"CPU": 1}, "min_workers": 2, "max_workers": 2, "hosts": 2}
    cluster = priced_cluster(w=node_type | DOLLAR_A_SECOND)
    reprice(cluster, "head", price_micros=HOUR_S * 10**6)
    cluster.wait(20)
    cluster.autoscaler_runs = False
    shut_down = [Observation(instance_id=id, shut_down=True) for id in ("w-1", "w-2")]
    cluster.send(Report(autoscaler=AutoscalerReport(observations=shut_down)))
    cluster.crash("head")
    cluster.wait(60)
    assert not cluster.state.head()
    assert len(cluster.state.instances.live) == 2
    assert bill_of(cluster.log, cluster.now_ms).idle_by_type()["w"].cost == 2 * 20
    assert during(cluster, 10).total.cost == 0


def act_at_random(cluster, random, name):
    state, job = cluster.state, random.choice("abc")
    needs = random.choice([{"CPU": 1}, {"CPU": 3}, {"CPU": 1, "GPU": 0.5}, {"GPU": 2}])
    job = job if job in state.jobs.live or job not in state.jobs.past else name
    match random.randrange(9):
        case 0 | 1:
            cluster.tasks(name, needs, random.randint(1, 4), random.randint(1, 20), job)
        case 2:
            cluster.actor(name, needs, job, detached=random.random() < 0.3)
            cluster.actor(f"beside-{name}", job=job)
        case 3:
            cluster.group(name, [needs] * 2, job=job)
            cluster.tasks(f"in-{name}", needs, takes=5, job=job, inside=name)
        case 4 if job in state.jobs.live:
            cluster.exit(job)
        case 5 if state.instances.live:
            cluster.provider.vanish(random.choice(list(state.instances.live)))
        case 6:
            reprice(cluster, random.choice(["head", "cpu"]), price_micros=random.randrange(10**8))
        case 7 if state.backlogs:
            cluster.block(random.choice(list(state.backlogs)), on=[name], timed=True)
        case 8:
            cluster.submit(name, needs)


@pytest.mark.parametrize("seed", range(6))
def test_the_bill_is_the_sum_of_each_seconds_status(seed):
    random, expected = Random(seed), Counter()
    cluster = priced_cluster(
        cpu={"resources": {"CPU": 4}, "min_workers": 1, "max_workers": 2, "price": 0.7},
        gpu={"resources": {"CPU": 6, "GPU": 3}, "max_workers": 2, "price": 12.5},
    )
    cluster.provider.start_ms = 3000
    before = bill_of(cluster.log, cluster.now_ms)
    for second in range(80):
        if random.random() < 0.4:
            with contextlib.suppress(Refused):
                act_at_random(cluster, random, f"n{second}")
        cluster.wait(0)
        expected.update(per_second(cluster.state, cluster.log))
        cluster.wait(1)
    bill = bill_of(cluster.log, cluster.now_ms)
    bill.add(before, -1)
    assert len(bill.by_job()) > 1
    assert sums_of(bill) == pytest.approx(+expected, abs=1e-9)
    for rows in (bill.by_job(), bill.by_queue(), bill.by_type()):
        assert tuple(map(sum, zip(bill.idle, *rows.values(), strict=True))) == bill.total


def check_against_brute_force(log):
    state, expected = State(), Counter()
    for batch in log:
        seconds = (batch.time_ms - state.date_ms) / 1000
        if seconds:
            rates = per_second(state, log)
            expected.update({key: rate * seconds for key, rate in rates.items()})
        apply_batch(state, batch)
    assert sums_of(bill_of(log, state.date_ms)) == pytest.approx(+expected, abs=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_the_bill_of_a_run_with_faults_agrees_with_the_status(seed):
    check_against_brute_force(simulated_log(seed))


@pytest.mark.parametrize("folder", STORED_LOGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_bill_of_a_stored_log_agrees_with_the_status(folder):
    check_against_brute_force(list(read_log(folder)))
