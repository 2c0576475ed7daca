"""Tests `roost up` after a reboot, which ends every process and keeps the state directory."""

import shutil
import signal

import psutil
import pytest

from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from tests.support.control_client import Control, cluster_file, shape
from tests.support.sandbox import end_all
from tests.support.waiting import wait_until

FILE = cluster_file({"resources": {"CPU": 2}, "min_workers": 1}, cluster_name="first")


def end_services(cluster):
    """Kill the cluster's services. Its workers live on, as instances on other machines would."""
    services = process_records.running(StateDir(cluster.state_dir))
    for process in sorted(services, key=lambda process: process.role != "supervisor"):
        process.signal(signal.SIGKILL)
    wait_until(lambda: not process_records.running(StateDir(cluster.state_dir)))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["power cut", "shutdown"])
def test_up_resumes_from_the_stored_log(start_cluster, number):
    cluster = start_cluster(FILE, env={"ROOST_HISTORY_SIZE": "4Ki"})
    before = cluster.address, cluster.token
    control = Control(*before)
    group = control.CreateGroup(bundles=[shape(CPU=2)], name="kept").group
    done = cluster.json("submit", "--", "echo", "said before")
    waiting = control.SubmitJob(command=["true"], shape=shape(CPU=1, licence=1)).job
    users_log = cluster.write("home/logs/training.log", "kept")

    end_all(cluster, number)
    offer = {"resources": {"CPU": 2, "licence": 1}}
    cluster.up(FILE | {"available_node_types": FILE["available_node_types"] | {"new": offer}})

    assert (cluster.address, cluster.token) == before
    control = Control(*before)
    alive = [node for node in control.GetStatus().nodes if node.state == "ALIVE"]
    assert all(psutil.pid_exists(node.pid) for node in alive)
    wait_until(lambda: control.group(group.id).state == "CREATED")
    assert list(control.ReadJobOutput(job_id=waiting.id, follow=True))[-1].job.state == "SUCCEEDED"
    assert cluster.roost("logs", done["id"]).stdout == "said before\n"
    assert users_log.read_text() == "kept"


def test_a_resume_that_fails_loses_nothing_and_down_deletes_all(start_cluster):
    cluster = start_cluster(FILE)
    (worker,) = Control(cluster.address, cluster.token).workers()
    end_services(cluster)

    assert "resume it with `roost up FILE`" in cluster.roost("status").stderr
    types = FILE["available_node_types"]
    larger = types | {"head": types["head"] | {"resources": {"CPU": 7}}}
    refused = cluster.roost("up", cluster.write("b.yaml", FILE | {"available_node_types": larger}))
    assert "cannot resume the cluster first: the resources" in refused.stderr
    other = cluster.roost("up", cluster.write("other.yaml", FILE | {"cluster_name": "second"}))
    assert (other.returncode, "the stopped cluster first" in other.stderr) == (1, True)
    data, backup = cluster.state_dir / "redis-data" / "appendonlydir", cluster.folder / "backup"
    data.rename(backup)
    empty = cluster.roost("up", cluster.file)
    assert (empty.returncode, "Redis has lost data" in empty.stderr) == (1, True)
    shutil.rmtree(data)
    backup.rename(data)
    cluster.up(FILE)
    assert [node.id for node in Control(cluster.address, cluster.token).workers()] == [worker.id]

    assert cluster.json("down") == {"stopped": True}
    cluster.up(FILE | {"cluster_name": "second"})
    assert len(cluster.status()["nodes"]) == 2
