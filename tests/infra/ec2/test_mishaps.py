"""Tests that no EC2 instance is left running unnoticed, whatever happens to the head."""

import signal

import pytest

from tests.infra.ec2.clusters import (
    MACHINE,
    TIMEOUT_S,
    UP,
    cluster_file,
    eventually,
    signal_the_head,
)
from tests.infra.ec2.constants import OTHER_ACCOUNT, OTHER_KEY

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}

pytestmark = pytest.mark.timeout(300)


def one_worker(node_config=MACHINE, **settings):
    file = cluster_file({"w": {"node_config": node_config, "min_workers": 1}})
    file["provider"] |= settings
    return file


def start_up(cloud, cluster):
    """Start `roost up`, and return its process while it waits for an instance that never boots."""
    cloud.boot = None
    up = cluster.spawn_roost("up", cluster.write("c.yaml", one_worker()), *UP)
    eventually(cloud.alive)
    return up


def test_a_worker_ends_itself_once_its_head_has_been_silent_for_long(cloud, cluster):
    cluster.up(one_worker(give_up_after_s=10), *UP)
    [machine] = cloud.boot.machines.values()
    # As when a machine vanishes, no connection is closed.
    signal_the_head(cluster, signal.SIGSTOP)
    try:
        eventually(lambda: not cloud.alive())
    finally:
        signal_the_head(cluster, signal.SIGKILL)
    assert "no word of a GCS leader for 10 s" in machine.console
    assert cloud.sent("TerminateInstances") == []


def test_an_up_or_down_that_may_have_left_instances_says_so_and_the_next_down_ends_them(
    cloud, cluster
):
    up = start_up(cloud, cluster)
    cloud.fail("TerminateInstances", "UnauthorizedOperation")
    up.send_signal(signal.SIGINT)
    said = up.communicate(timeout=TIMEOUT_S)[1]
    assert "may still run" in said and "ec2:TerminateInstances" in said
    cloud.heal()

    cloud.fail("DescribeInstances", "RequestLimitExceeded")
    cloud.requests.clear()
    down = cluster.spawn_roost("down")
    eventually(lambda: cloud.sent("DescribeInstances"))
    down.send_signal(signal.SIGINT)
    assert "run `roost down` again" in down.communicate(timeout=TIMEOUT_S)[1]
    eventually(lambda: not cluster.processes())
    cloud.heal()

    done = cluster.roost("down", env=NO_KEYS)
    assert done.returncode == 1 and "Unable to locate credentials" in done.stderr
    assert len(cloud.alive()) == 1
    assert cluster.roost("down").returncode == 0
    assert cloud.alive() == []


def test_stop_names_the_instances_that_it_leaves_and_the_next_stop_ends_them(cloud, cluster):
    file = cluster_file({"w": {"node_config": MACHINE, "min_workers": 2}})
    cluster.up(file, *UP)
    job = cluster.json("submit", "--", "echo", "kept")
    # With the GCS gone, nothing tells the raylets to leave, so only EC2 can end their instances.
    signal_the_head(cluster, signal.SIGSTOP)
    signal_the_head(cluster, signal.SIGKILL)
    eventually(lambda: not cluster.processes())
    cloud.fail("TerminateInstances", "UnauthorizedOperation")
    done = cluster.roost("stop")
    assert (done.returncode, done.stdout, len(cloud.alive())) == (1, "", 2)
    for words in ("try `roost stop` again", "2 of 2 are left", "w-1", "w-2", "TerminateInstances"):
        assert words in done.stderr

    cloud.heal()
    assert cluster.roost("stop").returncode == 0
    assert cloud.alive() == []
    cluster.up(file, *UP)
    assert cluster.roost("logs", job["id"]).stdout == "kept\n"
    assert cluster.json("stop") == {"stopped": True}
    assert cloud.alive() == []


def test_down_with_the_credentials_of_another_account_does_not_claim_success(cloud, cluster):
    start_up(cloud, cluster)
    eventually(lambda: list(cluster.state_dir.glob("launched-in-*")))
    signal_the_head(cluster, signal.SIGSTOP)
    signal_the_head(cluster, signal.SIGKILL)
    eventually(lambda: not cluster.processes())

    done = cluster.roost("down", env={"AWS_ACCESS_KEY_ID": OTHER_KEY})
    assert (done.returncode, done.stdout, len(cloud.alive())) == (1, "", 1)
    assert f"account 123456789012, and this looked in AWS account {OTHER_ACCOUNT}" in done.stderr

    # The instance itself shows that the account is the right one.
    cloud.fail("GetCallerIdentity", "AccessDenied")
    assert cluster.json("down") == {"stopped": True}
    assert cloud.alive() == list(cluster.state_dir.glob("launched-in-*")) == []


def test_apply_keeps_the_workers_if_their_replacements_could_not_launch(cloud, cluster):
    cluster.up(one_worker(), *UP)
    mistyped = cluster.write("new.yaml", one_worker(MACHINE | {"ImageId": "ami-0"}))
    done = cluster.roost("apply", mistyped)
    assert done.returncode == 2
    assert "nothing was changed: node type w: ec2:RunInstances failed" in done.stderr
    assert [each["state"] for each in cluster.status()["instances"]] == ["RUNNING"]

    # The autoscaler has credentials, so lacking them here must not keep anyone from saving money.
    suspended = cluster_file({"w": {"node_config": MACHINE, "suspend": True}})
    done = cluster.roost("apply", cluster.write("new.yaml", suspended), env=NO_KEYS)
    assert done.returncode == 0 and "applied untried" in done.stderr
    eventually(lambda: not cloud.alive())


def test_an_up_that_is_killed_leaves_no_instance(cloud, cluster):
    start_up(cloud, cluster).kill()
    eventually(lambda: not cloud.alive() and not cluster.processes())


def test_a_new_autoscaler_keeps_a_node_that_ec2_does_not_list_yet(cloud, cluster):
    cloud.late = True
    cluster.up(one_worker(), *UP)
    [autoscaler] = (each for each in cluster.processes() if "roost_autoscaler" in each.cmdline())
    autoscaler.kill()
    cloud.requests.clear()
    # One may be the old autoscaler's, and each is acted on before the next is asked for.
    eventually(lambda: len(cloud.sent("DescribeInstances")) >= 3)
    assert [(each["id"], each["state"]) for each in cluster.status()["instances"]] == [
        ("w-1", "RUNNING")
    ]
    cloud.catch_up()
