"""Tests whole clusters on the fake Compute Engine, whose machines really run their scripts."""

import json
import shutil
import signal

import pytest

from tests.infra.ec2.clusters import TIMEOUT_S, UP, eventually, failing, signal_the_head
from tests.infra.gce.constants import MACHINE, SOLD_OUT, ZONES, cluster_file

pytestmark = [
    pytest.mark.timeout(300),
    pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing"),
]


def test_a_job_waits_out_a_quota_runs_in_the_second_zone_and_a_notice_drains(cloud, cluster):
    spot = {"node_config": MACHINE | {"scheduling": {"provisioningModel": "SPOT"}}}
    mounts = {"~/greeting": str(cluster.write("greeting", "from set-up"))}
    setup = ["""echo "export GREETING='$(cat greeting)'" >> ~/.bashrc"""]
    prices = cluster.write("prices.yaml", {"n1-standard-2": 0.1})
    file = cluster_file({"spot": spot}, setup_commands=setup, file_mounts=mounts)
    cluster.up(file, *UP, "--tls", "--prices", prices)
    cloud.fail("InsertInstance", 403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded. Limit: 0.0")
    job = cluster.spawn_roost("submit", "--cpu", "1", "--", "sh", "-c", "echo $GREETING")
    assert "Quota 'CPUS' exceeded. Limit: 0.0. Raise that quota" in failing(cluster)
    cloud.fail(*SOLD_OUT, zone=ZONES[0])
    del cloud.faults[0]
    assert job.communicate(timeout=TIMEOUT_S)[0] == "from set-up\n"
    [machine] = cloud.alive()
    assert machine.zone == ZONES[1]
    assert cluster.json("cost")["total"] > 0
    shown = [cluster.logs(), json.dumps(cluster.status()), cloud.boot.machines[machine.id].console]
    assert not any(cluster.token in text for text in (*shown, str(machine)))

    cloud.boot.machines[machine.id].spot_notice = True
    eventually(lambda: not cloud.machines)
    assert "it was preempted" in cluster.roost("history").stdout


def test_a_failed_set_up_is_named_and_down_leaves_no_machine(cloud, cluster):
    types = {
        "kept": {"node_config": MACHINE, "min_workers": 1},
        "w": {"node_config": MACHINE, "resources": {"w": 1}, "worker_setup_commands": ["exit 3"]},
    }
    cluster.up(cluster_file(types), *UP)
    cluster.roost("submit", "--detach", "--resource", "w=1", "--", "true")
    assert "w.worker_setup_commands[0] exited with status 3" in failing(cluster)
    eventually(lambda: any("-w-" in each.instance for each in cloud.sent("DeleteInstance")))
    assert cluster.roost("down").returncode == 0
    assert cloud.alive() == []


def test_a_worker_that_has_lost_its_head_deletes_itself_or_else_stops(cloud, cluster):
    with_account = MACHINE | {"serviceAccounts": [{"email": "default"}]}
    types = {
        "able": {"node_config": with_account, "min_workers": 1},
        "unable": {"node_config": MACHINE, "min_workers": 1},
    }
    cluster.up(cluster_file(types, {"give_up_after_s": 10}), *UP)
    signal_the_head(cluster, signal.SIGSTOP)
    try:
        eventually(lambda: [each.status for each in cloud.alive()] == ["TERMINATED"])
    finally:
        signal_the_head(cluster, signal.SIGKILL)
    assert "unable" in cloud.alive()[0].name and cloud.sent("DeleteInstance") == []
    eventually(lambda: not cluster.processes())
    assert cluster.roost("down").returncode == 0
    assert cloud.alive() == []
