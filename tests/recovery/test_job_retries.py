"""Tests `roost submit --retries` on real clusters, whose nodes are killed, paused and preempted."""

import contextlib
import json
import os
import signal
import sys

import grpc
import pytest

from tests.support.control_client import Control, cluster_file, shape
from tests.support.sandbox import Cluster, end_all
from tests.support.waiting import wait_until

FILE = cluster_file({"resources": {"CPU": 1}, "max_workers": 2})
# The first try leaves its line unfinished and waits to be lost, and any other succeeds.
TWO_TRIES = 'printf "try $ROOST_JOB_TRY"; [ $ROOST_JOB_TRY != 1 ] || exec sleep 600'
# The driver attaches to the head, and so does not end with the command's node.
OWNS_AN_ACTOR = """
import os, sys, time, roost

roost.init(address=sys.argv[1], namespace="shared")

@roost.remote(num_cpus=0, label_selector={"ray.io/node-group": "head"})
class Named:
    def pid(self):
        return os.getpid()

actor = Named.options(name="only-one").remote()
roost.get(actor.pid.remote())
while os.environ["ROOST_JOB_TRY"] == "1":
    print("first")
    time.sleep(0.2)
print("second")
"""
# The first try exits with 1 if its actor, which is on a worker node, dies before it does.
FAILS_WITH_ITS_ACTOR = """
import os, time, roost

@roost.remote(num_cpus=1)
class Sleeper:
    def sleep(self, seconds):
        time.sleep(seconds)

sleeper = Sleeper.remote()
roost.get(sleeper.sleep.remote(0))
print("try", os.environ["ROOST_JOB_TRY"])
roost.get(sleeper.sleep.remote(600 if os.environ["ROOST_JOB_TRY"] == "1" else 0))
"""


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster()
    try:
        cluster.up(FILE, env={"ROOST_PREEMPTION_GRACE": "1"})
        yield cluster
    finally:
        print(cluster.logs())
        cluster.close()


@pytest.fixture
def control(cluster):
    return Control(cluster.address, cluster.token)


def output(control, job_id):
    with contextlib.suppress(grpc.RpcError):
        return b"".join(reply.data for reply in control.ReadJobOutput(job_id=job_id)).decode()
    return ""


def host_of(control, job_id, once_it_says):
    """Return the node of a job, once the job has written these words."""
    wait_until(lambda: once_it_says in output(control, job_id), timeout_s=60)
    job = list(control.ReadJobOutput(job_id=job_id))[-1].job
    return next(node for node in control.GetStatus().nodes if node.id == job.node_id)


def end_of(control, job_id):
    return list(control.ReadJobOutput(job_id=job_id, follow=True))[-1].job


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "preemption"])
def test_submit_follows_a_job_across_its_tries(cluster, control, number):
    options = "--retries", "2", "--cpu", "1", "--name", number.name
    submit = cluster.spawn_roost("submit", *options, "--", "sh", "-c", TWO_TRIES)
    os.kill(host_of(control, number.name, "try 1").pid, number)

    stdout, stderr = submit.communicate(timeout=90)
    assert (submit.returncode, stdout) == (0, "try 1\ntry 2"), stderr
    assert "--- roost: try 2 of 3 starts, as node " in stderr
    job = cluster.json("logs", number.name)
    assert (job["state"], job["tries"], job["retries"]) == ("SUCCEEDED", 2, 2)
    assert "lost try 1 of 3" in json.dumps(cluster.json("history", number.name))
    assert "SUCCEEDED, try 2 of 3" in cluster.roost("status").stdout
    exported = cluster.folder / f"{number.name}.roost"
    assert cluster.roost("export", exported).returncode == 0
    assert "lost try 1 of 3" in cluster.roost("history", "--log", exported, job["id"]).stdout
    assert "roost_job_retries_total 0" not in control.GetMetrics().text


def test_a_try_on_a_paused_node_cannot_act_as_the_job(cluster, control):
    command = [sys.executable, "-c", OWNS_AN_ACTOR, cluster.address]
    job = control.SubmitJob(command=command, shape=shape(CPU=1), retries=1).job
    paused = host_of(control, job.id, "first")
    os.kill(paused.pid, signal.SIGSTOP)
    try:
        assert end_of(control, job.id).state == "SUCCEEDED", output(control, job.id)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(paused.pid, signal.SIGCONT)

    stale = {"ROOST_JOB_ID": job.id, "ROOST_JOB_TRY": "1"}
    late = cluster.run(sys.executable, "-c", "import roost; roost.init('auto')", env=stale)
    assert f"try 1 of job {job.id} was lost with its node" in late.stderr
    with pytest.raises(grpc.RpcError, match="was lost with its node"):
        control.CreateGroup(bundles=[shape(CPU=1)], job_id=job.id, job_try=1)
    assert "first" not in output(control, job.id).partition("--- roost: try 2")[2]


def test_a_command_that_fails_is_not_retried_and_bad_values_are_refused(cluster, control):
    failed = cluster.roost("submit", "--retries", "2", "--", "sh", "-c", "echo once; exit 3")
    assert (failed.returncode, failed.stdout) == (3, "once\n")
    refused = cluster.roost("submit", "--retries", "-1", "--", "true")
    assert (refused.returncode, "--retries must be from 0 to 1,000" in refused.stderr) == (2, True)
    with pytest.raises(grpc.RpcError, match="from 0 to 1,000, not 1001"):
        control.SubmitJob(command=["true"], retries=1001)


def test_a_job_on_the_head_uses_up_its_retries(cluster, control):
    command = ["sh", "-c", "echo try $ROOST_JOB_TRY; exec sleep 600"]
    on_head = {"label_selector": {"ray.io/node-group": "head"}}
    job = control.SubmitJob(command=command, shape=on_head, retries=1).job
    for words in ("try 1\n", "try 2\n"):
        os.kill(host_of(control, job.id, words).pid, signal.SIGKILL)

    followed = cluster.json("logs", "--follow", job.id)
    assert (followed["state"], followed["stdout"]) == ("FAILED", "try 1\ntry 2\n")
    assert followed["detail"].startswith("its retries are used up after 2 tries: the head is gone")


ENDINGS = {
    "power cut": lambda cluster: end_all(cluster, signal.SIGKILL),
    "shutdown": lambda cluster: end_all(cluster, signal.SIGTERM),
    "stop": lambda cluster: cluster.json("stop"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_restart_of_the_cluster_uses_one_retry(start_cluster, ending):
    file = cluster_file({"resources": {"CPU": 2}, "min_workers": 2})
    cluster = start_cluster(file)
    control = Control(cluster.address, cluster.token)
    command = [sys.executable, "-c", FAILS_WITH_ITS_ACTOR]
    ids = [
        control.SubmitJob(command=command, shape=needs, retries=1).job.id
        for needs in (shape(), shape(CPU=1))
    ]
    for id in ids:
        host_of(control, id, "try 1")

    ENDINGS[ending](cluster)
    cluster.up(file)

    control = Control(cluster.address, cluster.token)
    for id in ids:
        job = end_of(control, id)
        assert (job.state, job.tries) == ("SUCCEEDED", 2), job.detail
