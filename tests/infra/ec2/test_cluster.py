"""Tests whole clusters on the emulated EC2, whose instances really run their user data."""

import base64
import json
import shutil
import subprocess

import pytest

from tests.infra.ec2.clusters import MACHINE, TIMEOUT_S, UP, cluster_file, eventually, failing
from tests.infra.ec2.constants import SOLD_OUT, ZONES
from tests.support.providers.cloud_machine import scripts_of

SPOT = MACHINE | {"InstanceMarketOptions": {"MarketType": "spot"}}

pytestmark = pytest.mark.timeout(300)


def test_a_job_gets_an_instance_which_goes_when_idle_and_down_ends_the_rest(cloud, cluster):
    cloud.late = True
    types = {
        "kept": {"node_config": MACHINE, "min_workers": 1},
        "rare": {"node_config": MACHINE, "resources": {"rare": 1}, "idle_timeout_s": 1},
    }
    setup = ["""echo 'export GREETING="from set-up"' >> ~/.bashrc"""]
    cluster.up(cluster_file(types, setup_commands=setup), *UP, "--tls")
    done = cluster.roost("submit", "--resource", "rare=1", "--", "sh", "-c", "echo $GREETING")
    assert (done.returncode, done.stdout) == (0, "from set-up\n"), done.stderr
    cloud.catch_up()

    eventually(lambda: len(cloud.alive()) == 1)
    assert len(cloud.sent("RunInstances")) == 4  # Two were dry runs.
    shown = [cluster.logs(), json.dumps(cluster.status()), str(cloud.alive()[0].get_tags())]
    for request in cloud.sent("RunInstances"):
        shown += map(bytes.decode, scripts_of(base64.b64decode(request["UserData"])))
    shown += (machine.console for machine in cloud.boot.machines.values())
    secrets = (cluster.token, base64.b64encode(cluster.token.encode()).decode(), "PRIVATE KEY")
    assert not any(secret in text for text in shown for secret in secrets)

    assert cluster.roost("down").returncode == 0
    assert cloud.alive() == []


def test_refused_launches_say_why_and_are_tried_again(cloud, cluster):
    gpu = {"node_config": MACHINE | {"InstanceType": "g5.xlarge"}, "max_workers": 5}
    cluster.up(cluster_file({"gpu": gpu}), *UP)
    cloud.fail("RunInstances", SOLD_OUT, "We have no g5.xlarge here.")
    job = cluster.spawn_roost("submit", "--gpu", "1", "--", "echo", "ran")
    detail = failing(cluster)
    assert "We have no g5.xlarge here" in detail and "next try" in detail.lower()
    cloud.heal()
    assert job.communicate(timeout=TIMEOUT_S)[0] == "ran\n"
    assert len(cloud.alive()) == 1


def test_a_failed_set_up_command_is_named_and_its_instance_ends_itself(cloud, cluster):
    types = {"w": {"node_config": MACHINE, "worker_setup_commands": ["true", "exit 3"]}}
    cluster.up(cluster_file(types), *UP)
    cluster.roost("submit", "--detach", "--cpu", "1", "--", "true")
    assert "w.worker_setup_commands[1] exited with status 3" in failing(cluster)
    assert cloud.sent("TerminateInstances") == []


def test_sold_out_spot_gives_way_to_on_demand_and_a_spot_notice_drains(cloud, cluster):
    if not shutil.which("curl"):
        pytest.skip("curl is missing: install it with the system's package manager")
    types = {
        "spot": {"node_config": SPOT, "price": 0.03},
        "on-demand": {"node_config": MACHINE, "price": 0.1, "idle_timeout_s": 1},
    }
    cluster.up(cluster_file(types), *UP)
    cloud.fail("RunInstances", SOLD_OUT, **{"InstanceMarketOptions.MarketType": "spot"})

    def markets_after_a_job():
        eventually(lambda: not cloud.alive())
        cloud.requests.clear()
        assert cluster.roost("submit", "--cpu", "2", "--", "true").returncode == 0
        return [r.get("InstanceMarketOptions.MarketType") for r in cloud.sent("RunInstances")]

    markets = markets_after_a_job()
    assert markets[:2] == ["spot"] * len(ZONES) and None in markets
    cloud.heal()
    eventually(lambda: markets_after_a_job() == ["spot"])

    [spot] = cloud.alive()
    cloud.boot.machines[spot.id].spot_notice = True
    eventually(lambda: not cloud.alive())
    assert "it was preempted" in cluster.roost("history").stdout


def test_the_hosts_of_a_replica_come_and_go_together(cloud, cluster):
    """Two replicas of four hosts are a cap of eight."""
    tpu = {"node_config": MACHINE, "resources": {"TPU": 4}, "hosts": 4, "max_workers": 8}
    cluster.up(cluster_file({"tpu": tpu}, idle_timeout_minutes=0.02), *UP)
    script = (
        "import roost, sys; roost.init()\n"
        "roost.get(roost.util.placement_group([{'TPU': 4}] * 4).ready())\n"
        "print('placed', flush=True); sys.stdin.read()"
    )
    driver = cluster.spawn_roost("run", cluster.write("group.py", script), stdin=subprocess.PIPE)
    assert driver.stdout.readline() == "placed\n"
    assert len(cloud.alive()) == len(cloud.boot.machines) == 4
    driver.communicate("")
    eventually(lambda: not cloud.alive())


def test_up_starts_nothing_if_no_launch_could_work(cloud, cluster):
    file = cluster.write("c.yaml", cluster_file({"w": {"node_config": MACHINE | {"ImageId": "x"}}}))
    done = cluster.roost("up", file, *UP)
    assert done.returncode != 0 and "--host 127.0.0.1 is loopback" in done.stderr
    assert "node type w: ec2:RunInstances failed with InvalidAMIID.NotFound" in done.stderr
    assert (cluster.processes(), cloud.alive()) == ([], [])
