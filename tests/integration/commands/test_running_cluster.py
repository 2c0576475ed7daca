"""Tests the commands that talk to a running cluster, all on one shared cluster."""

import json
import os
import signal
import sys
from importlib.metadata import version

import pytest

from tests.support.redis import taken_port
from tests.support.waiting import wait_until

FILE = """
cluster_name: "[bold]shared"
max_workers: 3
available_node_types:
  head: {resources: {CPU: 1, GPU: 2, memory: 4Gi}}
  worker: {resources: {CPU: 2, licence: 1}, max_workers: 1, price: 0.25}
"""


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(FILE)


def python(code):
    return "--", sys.executable, "-c", code


def job(cluster, name):
    return next((job for job in cluster.status()["jobs"] if job["name"] == name), {"state": None})


def test_json_has_real_numbers_and_empty_lists(cluster):
    status = cluster.status()
    assert (status["groups"], status["waiting"]) == ([], [])
    assert isinstance(status["sequence"], int)
    (head,) = [node for node in status["nodes"] if node["head"]]
    assert (head["type"], head["state"]) == ("head", "ALIVE")
    assert head["total"] == head["available"] == {"CPU": 1, "GPU": 2, "memory": 4 * 2**30}
    assert cluster.json("why") == {"waiting": []}


def test_submit_streams_both_outputs_and_exits_with_the_jobs_status(cluster):
    code = "import sys; print(sys.argv[1:]); print('oh', file=sys.stderr); sys.exit(7)"
    done = cluster.roost("submit", "--name", "seven", *python(code), "--json", "$HOME", "a b")
    assert (done.returncode, done.stdout) == (7, "['--json', '$HOME', 'a b']\n")
    assert "oh\n" in done.stderr

    logs = cluster.roost("logs", "seven")
    assert (logs.returncode, logs.stdout, logs.stderr) == (0, done.stdout, "oh\n")
    found = cluster.json("logs", job(cluster, "seven")["id"][:8])
    assert (found["state"], found["exit_code"]) == ("FAILED", 7)
    assert (found["stdout"], found["stderr"]) == (done.stdout, "oh\n")
    assert "already ended" in cluster.roost("cancel", "seven").stdout


def test_submit_with_json_keeps_the_jobs_output_off_stdout(cluster):
    done = cluster.roost("submit", "--json", "--", "echo", "hello")
    assert (json.loads(done.stdout)["state"], done.stderr) == ("SUCCEEDED", "hello\n")


def test_output_arrives_byte_for_byte(cluster):
    code = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 4096)"
    assert cluster.roost("submit", *python(code), text=False).stdout == bytes(range(256)) * 4096


def test_a_job_that_a_signal_ends_or_that_cannot_start_fails(cluster):
    assert cluster.roost("submit", "--", "sh", "-c", "kill -9 $$").returncode == 137
    missing = cluster.roost("submit", "--", "no-such-program")
    assert missing.returncode != 0
    assert "no-such-program" in missing.stderr


def test_a_job_holds_just_what_it_asks_for_and_status_shows_it(cluster):
    name = "[red]\x1b[2Jholder"
    asks = "--gpu", 0.25, "--memory", "1Gi", "--name", name
    job_id = cluster.roost("submit", "--detach", *asks, "--", "sleep", 600).stdout.strip()
    wait_until(lambda: job(cluster, name)["state"] == "RUNNING")
    (head,) = [node for node in cluster.status()["nodes"] if node["head"]]
    assert head["available"] == {"CPU": 1, "GPU": 1.75, "memory": 3 * 2**30}

    page = cluster.roost("status").stdout
    rows = [" ".join(line.split()) for line in page.splitlines()]
    # What is measured follows these, once there is a sample.
    held = [" ".join(row.split()[:4]) for row in rows]
    assert "GPU 0 ███░░░░░░░░░ 0.25/1" in held
    assert "GPU 1 ░░░░░░░░░░░░ 0/1" in held
    assert any(row.startswith("memory ███░░░░░░░░░ 1Gi/4Gi") for row in rows)
    assert "[bold]shared" in page
    assert "[red]\\x1b[2Jholder" in page
    assert "\x1b" not in page
    assert all(len(line) <= 80 and line == line.rstrip() for line in page.splitlines())
    assert "###........." in cluster.roost("status", env={"PYTHONIOENCODING": "ascii"}).stdout

    assert "is not waiting" in cluster.roost("why", job_id).stdout
    assert cluster.json("cancel", job_id[:8])["state"] == "CANCELLED"
    wait_until(lambda: not any(process.name() == "sleep" for process in cluster.processes()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_submit_says_why_it_waits_and_cancels_when_interrupted(cluster, number):
    name = f"misspelt-{number}"
    submit = cluster.spawn_roost("submit", "--name", name, "--resource", "license=1", "--", "true")
    assert "NO_NODE_TYPE" in submit.stderr.readline()
    (entry,) = cluster.json("why", name)["waiting"]
    assert (entry["kind"], entry["count"], entry["reason"]) == ("job", 1, "NO_NODE_TYPE")
    said = " ".join(cluster.roost("why").stdout.split())
    assert entry["detail"] in said
    assert entry["fix"] in said

    os.killpg(submit.pid, number)
    assert submit.wait() == 128 + number
    assert job(cluster, name)["state"] == "CANCELLED"


def test_the_more_urgent_job_goes_first(cluster):
    for name, priority in (("first", 0), ("older", 0), ("urgent", 5)):
        options = "--name", name, "--priority", priority, "--gpu", 2
        cluster.json("submit", "--detach", *options, "--", "sleep", 600)
    cluster.json("cancel", "first")
    wait_until(lambda: job(cluster, "urgent")["state"] == "RUNNING")
    assert "has not started" in cluster.roost("logs", "older").stderr
    for name in ("older", "urgent"):
        cluster.json("cancel", name)
    assert cluster.roost("logs", "--follow", "urgent").returncode == 0


def test_apply_lets_waiting_work_run(cluster):
    suspended = FILE + "  rare: {resources: {rare: 1}, suspend: true}\nprovider: {type: aws}"
    assert cluster.roost("apply", cluster.write("new.yaml", suspended)).returncode == 0
    submit = cluster.spawn_roost("submit", "--resource", "rare=1", "--", "echo", "at last")
    assert "SUSPENDED" in submit.stderr.readline()

    refused = cluster.roost("apply", cluster.write("new.yaml", suspended + "\nmax_workers: 1"))
    assert refused.returncode == 2
    assert "new.yaml:9: the key max_workers is given twice" in refused.stderr

    applied = cluster.json("apply", cluster.write("new.yaml", suspended.replace("true", "false")))
    assert [t["suspended"] for t in applied["node_types"]] == [False] * 3
    assert (submit.communicate()[0], submit.returncode) == ("at last\n", 0)


def test_submit_reads_on_after_the_gcs_restarts(cluster):
    script = "echo before; until [ -e go ]; do sleep 0.05; done; echo after"
    submit = cluster.spawn_roost("submit", "--", "sh", "-c", script)
    assert submit.stdout.readline() == "before\n"
    (leader,) = [service for service in cluster.status()["services"] if service["leader"]]
    os.kill(leader["pid"], signal.SIGKILL)
    cluster.write("go", "")
    assert (submit.stdout.read(), submit.wait()) == ("after\n", 0)


def test_the_address_comes_before_the_state_dir(cluster, sandbox):
    remote = {"ROOST_ADDRESS": cluster.address, "ROOST_TOKEN": cluster.token}
    assert sandbox.json("status", env=remote)["cluster_name"] == "[bold]shared"
    script = sandbox.write("s.py", "import roost; roost.init(); print(roost.cluster_resources())")
    assert "'GPU': 2" in sandbox.roost("run", script, env=remote).stdout

    wrong = sandbox.roost("status", "--json", env=remote | {"ROOST_TOKEN": "guess"})
    assert (wrong.returncode, wrong.stdout) == (1, "")
    assert "refused the token" in wrong.stderr
    assert "ROOST_TOKEN is not set" in sandbox.roost("why", env=remote | {"ROOST_TOKEN": ""}).stderr

    with taken_port() as port:
        nowhere = {"ROOST_ADDRESS": f"127.0.0.1:{port}"}
        assert f"no cluster answers at 127.0.0.1:{port}" in cluster.roost("why", env=nowhere).stderr
        assert cluster.roost("down", env=nowhere).returncode == 1
    assert cluster.status()["nodes"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("submit --cpu -1 true", 2, "CPU cannot be negative"),
        ("submit --cpu nan true", 2, "--cpu must be a finite number"),
        ("submit --gpu 1.5 true", 2, "whole devices"),
        ("submit --memory 8GB true", 2, "write 8Gi"),
        ("submit --resource licence true", 2, "NAME=AMOUNT"),
        ("submit --cpu 1 --resource CPU=2 true", 2, "CPU is given twice"),
        ("submit --cpus 1 true", 2, "--cpus"),
        ("logs nobody", 1, "nobody"),
        ("cancel nobody", 1, "nobody"),
        ("why nobody", 1, "nobody"),
        ("up gone.yaml", 2, "gone.yaml: cannot read it"),
        ("gcs --host=", 2, "--host is empty"),
        ("apply .", 2, "is a folder"),
        ("run gone.py", 2, "no script gone.py"),
        ("raylet --cluster cluster.yaml", 2, "one of head, worker"),
    ],
)
def test_bad_input_is_named(cluster, arguments, status, cause):
    done = cluster.roost(*arguments.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_version_and_help(sandbox):
    assert sandbox.roost("--version").stdout == f"roost {version('roost')}\n"
    assert "--address" in sandbox.roost("raylet", "--help").stdout
