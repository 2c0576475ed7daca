"""Tests one of each quick kind of fault, on one cluster that trims its log."""

import random

import pytest

from tests.chaos import checks, survival  # noqa: F401 (it registers its faults)
from tests.chaos.faults import FAULTS
from tests.chaos.loss import lose_data
from tests.chaos.rig import SMALL_HISTORY, Rig
from tests.support.control_client import shape
from tests.support.waiting import wait_until

QUICK = [
    "kill_worker",
    "kill_leader",
    "cut_redis",
    "kill_raylet",
    "pause_leader_until_replaced",
    "kill_redis",
    "empty_redis",
    "kill_autoscaler",
    "cut_remote_driver",
    "roll_redis_back",
    "second_autoscaler",
    "kill_node_of_job",
    "kill_head_after_handover",
]


@pytest.fixture(scope="module")
def rig():
    with Rig(SMALL_HISTORY) as rig:
        checks.after_fault(rig)
        yield rig


@pytest.fixture(autouse=True)
def _logs_for_a_failure(rig):
    yield
    print(rig.cluster.logs())


@pytest.mark.parametrize("name", QUICK)
def test_nothing_is_lost_or_doubled(rig, name):
    FAULTS[name][0](rig, random.Random(name))
    checks.after_fault(rig)


def test_work_says_that_redis_is_full_and_can_be_cancelled(rig):
    with rig.redis.full():
        job = rig.control.SubmitJob(command=["true"], shape=shape(nowhere=1)).job
        wait_until(lambda: "is full" in rig.cluster.roost("why", job.id).stdout)
        assert rig.cluster.json("cancel", job.id)["state"] == "CANCELLED"
    checks.after_fault(rig)


def test_status_says_that_redis_is_silent(rig):
    with rig.paused(rig.redis.process.pid):
        assert f"Redis at {rig.to_redis.address}" in rig.cluster.roost("status").stderr
    checks.after_fault(rig)


def test_a_loss_that_no_gcs_can_heal_is_named_and_nothing_is_decided(rig):
    """This test must come last, as it ends the cluster. It first waits until the log is trimmed."""
    wait_until(
        lambda: rig.witness.ask(rig.witness.log.first()).sequence > 1, checks.RECOVERY_TIMEOUT_S
    )
    lose_data(rig, behind=True)
