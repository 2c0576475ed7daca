"""Tests that commands say what happened and what they do, and print users' names as plain text."""

import contextlib
import os
import pty
import re
import shutil
import sys

import pytest

from tests.support.driving import script
from tests.support.waiting import wait_until

# A title, a C1 erase, a carriage return, a bidi override and Rich's markup.
HOSTILE = "a\x1b]0;title\x07b\x9b2Jc\rd\u202ee[/x]"
SHOWN = r"a\x1b]0;title\x07b\x9b2Jc\rd\u202ee[/x]"
# What Rich itself writes: colours, moves of the cursor, and the ends of lines.
OWN_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[mhlAK]|\r\n|\r(?=\x1b)")


def cluster_file(cpus=1, most=1):
    worker = {"resources": {"CPU": cpus, "w": 1}, "max_workers": most}
    types = {"head": {"resources": {"CPU": 2}}, "w": worker}
    return {"max_workers": 1, "head_node_type": "head", "available_node_types": types}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_file())


def story(cluster, id):
    return [event["description"] for event in cluster.json("history", id)["events"]]


def on_a_terminal(sandbox, *arguments):
    outer, inner = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "300"}
    command = sandbox.spawn_roost(*arguments, stdout=inner, stderr=inner, env=env)
    os.close(inner)
    seen = b""
    # A read fails once the command has closed its end.
    with contextlib.suppress(OSError), open(outer, "rb", buffering=0) as terminal:
        while data := terminal.read(65536):
            seen += data
    command.wait()
    return OWN_ESCAPES.sub("", seen.decode())


def test_tasks_that_finished_just_before_their_group_or_driver_were_not_ended(cluster):
    source = """
    import roost
    from roost.util import placement_group, remove_placement_group
    from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    @roost.remote
    def square(number): return number * number

    group = placement_group([{"CPU": 1}])
    roost.get(square.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote(1))
    remove_placement_group(group)
    roost.get([square.remote(number) for number in range(20)])
    """
    done = cluster.roost("submit", "--name", "squares", "--", *script(cluster, source))
    assert done.returncode == 0, done.stderr
    wait_until(lambda: "finished" in story(cluster, "square")[-1])
    told = "\n".join(story(cluster, "squares"))
    assert "was ended" not in told
    assert set(re.findall(r"task (\w+)", told)) == {"square"}


def test_workers_that_retire_after_max_calls_lose_nothing(cluster):
    source = """
    import roost

    @roost.remote(max_calls=1, num_cpus=0.5)
    def fresh(): pass

    roost.get([fresh.remote() for _ in range(20)])
    """
    assert cluster.run(*script(cluster, source)).returncode == 0
    wait_until(lambda: re.search("finished|no longer", story(cluster, "fresh")[-1]))
    assert not re.search("lost|no longer", str(story(cluster, "fresh")))


def test_a_task_that_crashes_on_its_drivers_node_is_recorded_with_its_crash(cluster):
    source = """
    import os, roost

    @roost.remote(max_retries=0)
    def faulty(): os._exit(3)

    roost.wait([faulty.remote()])
    """
    assert cluster.run(*script(cluster, source)).returncode == 0

    def causes():
        return [event["detail"] for event in cluster.json("history", "faulty")["events"]]

    wait_until(lambda: any("exited with code 3" in cause for cause in causes()))
    assert not any("finished" in line for line in story(cluster, "faulty"))


def test_a_submitted_job_is_one_with_its_driver(cluster):
    source = """
    import roost

    def train(): pass

    roost.init()
    print(roost.get_runtime_context().get_job_id())
    model = roost.remote(num_gpus=8)(train).remote()
    roost.get(roost.remote(lambda model: None).options(name="score").remote(model))
    """
    job = cluster.json("submit", "--detach", "--name", "nightly", "--", *script(cluster, source))
    (waiting,) = wait_until(
        lambda: [w for w in cluster.status()["waiting"] if w["name"] == "train"]
    )
    assert waiting["job_id"] == job["id"]
    (scoring,) = wait_until(
        lambda: [w for w in cluster.status()["waiting"] if w["name"] == "score"]
    )
    assert scoring["id"] == scoring["job_id"] == job["id"]
    assert [j["id"] for j in cluster.status()["jobs"] if j["state"] == "RUNNING"] == [job["id"]]
    driver_id = wait_until(lambda: cluster.json("logs", "nightly")["stdout"].strip())
    assert cluster.json("logs", driver_id)["id"] == job["id"]

    cancelled = cluster.json("cancel", driver_id)
    assert (cancelled["id"], cancelled["state"]) == (job["id"], "CANCELLED")
    wait_until(lambda: re.search("task train was (ended|given up)", str(story(cluster, "nightly"))))
    assert cluster.status()["waiting"] == []


@pytest.mark.parametrize("command", ["status", "raylet", "dashboard"])
def test_a_dashboards_link_in_place_of_an_address_is_refused_without_its_key(cluster, command):
    done = cluster.roost(command, env={"ROOST_ADDRESS": "http://127.0.0.1:1/?key=secret"})
    assert done.returncode == 2
    assert "is not HOST:PORT" in done.stderr
    assert "secret" not in done.stderr


def test_names_act_on_no_terminal(cluster):
    shape = f"--resource={HOSTILE}=1"
    job = cluster.json("submit", "--detach", "--name", HOSTILE, "--gpu=1", "--", "true")
    for arguments in (
        ["status"],
        ["why", HOSTILE],
        ["history", job["id"]],
        ["submit", shape, shape, "--", "true"],
        ["check", HOSTILE],
        ["status", HOSTILE],
        ["status", f"--{HOSTILE}"],
    ):
        page = on_a_terminal(cluster, *arguments)
        assert SHOWN in page.replace(r"\x0d", r"\r"), arguments
        assert page.isprintable(), arguments
    cluster.json("cancel", job["id"])


def test_a_jobs_own_output_is_left_as_it_is(cluster):
    done = cluster.roost("submit", "--", "printf", r"\033[31mred")
    assert done.stdout == "\x1b[31mred"


def test_a_job_whose_folder_its_node_lacks_fails_and_says_why(cluster):
    (laptop := cluster.folder / "laptop").mkdir()
    cluster.json("apply", cluster.write("none.yaml", cluster_file(most=0)))
    command = sys.executable, "-c", "print('ran elsewhere')"
    job = cluster.json("submit", "--detach", "--resource=w=1", "--", *command, cwd=laptop)
    shutil.rmtree(laptop)
    cluster.json("apply", cluster.file)

    ended = cluster.json("logs", "--follow", job["id"])
    assert (ended["state"], ended["exit_code"], ended["stdout"]) == ("FAILED", 126, "")
    assert str(laptop) in ended["detail"]
    assert ended["detail"] in ended["stderr"]


def test_apply_says_which_nodes_it_drains_and_what_keeps_them(cluster):
    job = cluster.json(
        "submit", "--detach", "--name=keeper", "--resource=w=1", "--", "sleep", "600"
    )
    node_id = wait_until(lambda: cluster.json("logs", job["id"])["node_id"])
    changed = cluster.write("changed.yaml", cluster_file(cpus=2))

    said = " ".join(cluster.roost("apply", changed).stdout.split())
    assert f"Draining node {node_id}" in said
    assert "as node type w has changed. It waits for job keeper." in said
    (node,) = cluster.json("apply", changed)["draining"]
    assert (node["id"], node["detail"]) == (node_id, "node type w has changed")
    assert f"No longer draining: {node_id}" in cluster.roost("apply", cluster.file).stdout
    cluster.json("cancel", job["id"])
