"""Tests the output of `roost simulate`. Its runs are tested in tests/unit/simulation."""

import json
from pathlib import Path

from tests.support.sample_history import VirtualLog, cluster_of

ROOT = Path(__file__).parents[3]
CLUSTER = {
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "gpu": {"resources": {"GPU": 2}, "max_workers": 1, "price": 3, "launch_s": 7},
    },
}
WORKLOAD = {
    "tasks": [
        {"name": "a", "resources": {"GPU": 0.5}},
        {"name": "b\x1b[2J", "resources": {"GPU": 2}, "at_s": 10, "patience_s": 3590},
    ]
}


def test_json_page_and_plan(sandbox):
    files = sandbox.write("c.yaml", CLUSTER), sandbox.write("w.yaml", WORKLOAD)
    answer = json.loads(sandbox.roost("simulate", *files, "--json").stdout)
    assert (answer["cost"], answer["end_s"], answer["findings"]) == (3, 3600, [])
    assert answer["nodes"][1] == {"id": "gpu-1", "type": "gpu", "joined_s": 7, "left_s": None}
    where = {"demand": "a", "node": "gpu-1", "devices": {"GPU": [0]}}
    assert answer["runs"] == [where | {"start_s": 7, "end_s": None, "wait_s": 7}]
    assert [(each["reason"], each["withdrawn_s"]) for each in answer["never_ran"]] == [
        ("BUSY", 3600)
    ]

    page = sandbox.roost("simulate", *files).stdout
    assert "would start 1 of 2 tasks and groups in 60 min, and cost $3.00." in page
    assert "GPU in use" in page
    assert "\x1b" not in page

    queues = sandbox.write("q.yaml", {"queues": {"default": {"limit": {"GPU": 0}}}})
    limited = sandbox.roost("simulate", *files, "--queues", queues, "--json")
    assert json.loads(limited.stdout)["runs"] == []
    plan = json.loads(sandbox.roost("plan", *files, "--queues", queues, "--json").stdout)
    assert (plan["launch"], {each["reason"] for each in plan["waiting"]}) == ({}, {"QUEUE_LIMIT"})

    warnings = sandbox.roost("plan", *files).stderr
    assert "plan ignores launch_s" in warnings
    assert "plan ignores at_s and patience_s" in warnings


def test_an_export_is_shown_beside_its_replay(sandbox):
    files = ROOT / "deploy/examples/cluster.yaml", ROOT / "tests/fixtures/export/format-1.roost"
    answer = json.loads(sandbox.roost("simulate", *files, "--json").stdout)
    assert answer["end_s"] == answer["real"]["end_s"] > 0
    assert answer["real"]["waits"]["started"] > 0
    assert "REAL  SIMULATED" in sandbox.roost("simulate", *files).stdout


def test_a_replay_puts_jobs_in_queues_that_the_real_cluster_lacked(sandbox):
    real = cluster_of(gpu={"resources": {"GPU": 2}, "max_workers": 1})
    for job in ("etl", "train-1"):
        real.tasks(f"of-{job}", {"GPU": 1}, count=4, takes=10, job=job)
    real.wait(60)
    log = VirtualLog(real)
    log.first_ms = real.now_ms - 60_000
    cluster = sandbox.write("c.yaml", CLUSTER | {"queues": {"prod": {"guaranteed": {"GPU": 2}}}})
    command = "simulate", cluster, log.export(sandbox.folder / "log"), "--queue"
    answer = json.loads(sandbox.roost(*command, "train*=prod", "--json").stdout)
    # Two at a time from the launch at 7 s, where they really ran one at a time from 10 s.
    assert answer["waits_by_queue"]["prod"]["longest_s"] == 17
    assert answer["real"]["waits_by_queue"]["prod"]["longest_s"] == 40
    rows = [line.split()[:2] for line in sandbox.roost(*command, "etl=prod").stdout.splitlines()]
    assert rows[rows.index(["prod", "4"]) + 1] == ["real", "4"]
    for option, words in (
        ("trian=prod", "no job matches trian: the jobs are etl and train-1"),
        ("etl=pord", "there is no queue pord: the cluster has default and prod"),
        ("prod", "--queue takes JOB=QUEUE"),
    ):
        done = sandbox.roost(*command, option)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
