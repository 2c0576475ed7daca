"""Tests the records of tasks, `roost tasks`, and `roost why` for what failed, on a real cluster."""

import os
import signal

import pytest

import roost
from tests.support.control_client import Control
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    node_id,
    raylet_pid,
    script,
    until_exists,
)
from tests.support.waiting import wait_until

PIPELINE = """
    import roost

    @roost.remote
    def parse(row):
        raise ValueError(f"bad row {row}\\nof the SECRET table")

    @roost.remote
    def clean(rows):
        pass

    @roost.remote
    def load():
        try:
            roost.get(clean.remote(clean.remote(parse.remote(7))))
        except ValueError as error:
            raise RuntimeError("cannot load") from error

    try:
        roost.get(load.remote())
    finally:
        if "early" in __import__("sys").argv:
            roost.shutdown()
    """


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 2}, spot={"CPU": 0, "spot": 2}))
    cluster.control = Control(cluster.address, cluster.token)
    return cluster


def tasks(cluster, id, **fields):
    return cluster.control.ListTasks(id=id, **fields)


def counts(found):
    return {
        each.name: (each.waiting, each.running, each.finished, each.failed, each.cancelled)
        for each in found.summary
    }


def chain(cluster, id):
    return [(link.kind, link.name, link.cause) for link in cluster.control.Why(id=id).failure]


def job_id():
    return roost.get_runtime_context().get_job_id()


def named(name, **options):
    return call.options(name=name, **options).remote


def fail_once(path):
    if not path.exists():
        path.touch()
        os._exit(1)


def test_counts_are_exact_at_once_and_first_failures_outlast_a_flood(cluster, tmp_path):
    with driving(cluster):
        broken = [named("parse")(int, f"x{n}") for n in range(3)]
        flood = [named("parse")(int, broken[0]) for _ in range(3000)]
        good = [named("parse")(int, n) for n in range(300)]
        retried = named("flaky")(fail_once, tmp_path / "once")
        silent = named("silent", num_returns=0)(int, "x")
        roost.cancel(never := named("never", resources={"none": 1})(int))
        refs = [*broken, *flood, *good, retried, never]
        roost.wait(refs, num_returns=len(refs))
        found = tasks(cluster, job := job_id(), limit=5)
        assert counts(found)["parse"] == (0, 0, 300, 3003, 0)
        assert counts(found)["never"] == (0, 0, 0, 0, 1)
        assert silent is None
        wait_until(lambda: counts(tasks(cluster, "silent")) == {"silent": (0, 0, 0, 1, 0)})
    failed = tasks(cluster, "parse", limit=5, states=["FAILED"])
    assert {task.id for task in failed.tasks[:3]} == {ref.hex() for ref in broken}
    assert failed.tasks[0].error.startswith("ValueError: invalid literal")
    assert "in call\n" in failed.tasks[0].traceback
    assert (failed.tasks[3].cause, failed.tasks[3].caused_by) == ("INPUT_FAILED", broken[0].hex())
    assert failed.omitted == {"FAILED": 2998, "FINISHED": 300} and not failed.partial
    (task,) = tasks(cluster, retried.hex()).tasks
    assert (task.state, task.attempts, task.job_id) == ("FINISHED", 2, job)
    assert task.pid and task.submitted_s - 0.1 < task.started_s <= task.ended_s
    page = cluster.roost("tasks", job).stdout
    assert "3,003" in page and "ValueError: invalid literal" in page and "Not shown: 2,984" in page
    assert "no state of a task" in cluster.roost("tasks", "--state", "dead").stderr


def test_only_a_task_that_has_begun_is_running(cluster, tmp_path):
    with driving(cluster):
        actor, gate = Caller.remote(), tmp_path / "gate"
        pid = roost.get(actor.call.remote(os.getpid))
        unplaced = Caller.options(resources={"none": 1}).remote()
        refs = [actor.call.remote(until_exists, gate) for _ in range(4)]
        refs += [named("hold")(until_exists, gate) for _ in range(5)]
        expected = {
            "Caller.__init__": (1, 0, 1, 0, 0),
            "Caller.call": (3, 1, 1, 0, 0),
            "hold": (3, 2, 0, 0, 0),
        }
        wait_until(lambda: counts(tasks(cluster, job_id())) == expected)
        (running,) = tasks(cluster, actor._actor_id.hex(), states=["RUNNING"]).tasks
        assert (running.id, running.pid) == (refs[0].hex(), pid)
        assert wait_until(lambda: cluster.control.Why(id=refs[-1].hex()).waiting)[0].name == "hold"
        gate.touch()
        roost.get(refs)
        assert counts(tasks(cluster, actor._actor_id.hex()))["Caller.call"] == (0, 0, 5, 0, 0)
        del unplaced


@pytest.mark.parametrize("way", ["python", "early", "submit"])
def test_why_follows_a_job_through_nested_tasks_and_inputs_to_the_first_cause(cluster, way):
    command = script(cluster, PIPELINE)
    done = (
        cluster.roost("submit", "--", *command) if way == "submit" else cluster.run(*command, way)
    )
    assert done.returncode == 1
    status = cluster.control.GetStatus()
    job = max(status.jobs, key=lambda each: each.ended_ms)
    assert (job.state, job.cause, job.error) == ("FAILED", "EXCEPTION", "RuntimeError: cannot load")
    assert status.failed_jobs and bool(job.command) == (way == "submit")
    assert chain(cluster, job.id) == [
        ("job", job.name, "EXCEPTION"),
        ("task", "load", "EXCEPTION"),
        ("task", "clean", "INPUT_FAILED"),
        ("task", "parse", "EXCEPTION"),
    ]
    assert counts(tasks(cluster, job.id))["clean"] == (0, 0, 0, 2, 0)
    if way == "python":
        page = cluster.roost("why", "script.py").stdout
        assert "because of task parse" in page and 'raise ValueError(f"bad row' in page
        cluster.roost("export", "log")
        (link,) = cluster.json("why", job.id, "--log", "log")["failure"]
        assert (link["cause"], link["traceback"]) == ("EXCEPTION", "")
        assert "cannot load" not in link["error"]


ENDINGS = """
    import contextlib, os, sys, roost

    def begin():
        context = roost.init()
        print(roost.get_runtime_context().get_job_id())
        return context

    def expect_failure():
        try:
            1 / 0
        except ZeroDivisionError:
            # As pytest does.
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()

    try:
        begin() and 1 / 0
    except ZeroDivisionError:
        roost.shutdown()
    with contextlib.suppress(ZeroDivisionError), begin():
        1 / 0
    if (child := os.fork()) == 0:
        begin() and os._exit(0)
    os.waitpid(child, 0)
    if (child := os.fork()) == 0:
        begin() and expect_failure()
        sys.exit(0)
    os.waitpid(child, 0)
    with begin():
        compile("x = = 1", "settings.py", "exec")
    """


def test_only_an_uncaught_exception_fails_a_driver(cluster):
    done = cluster.run(*script(cluster, ENDINGS))
    assert done.stderr.endswith("SyntaxError: invalid syntax\n")
    *others, last = ids = done.stdout.split()

    def job(id):
        return cluster.control.GetJob(job_id=id).details.job

    wait_until(lambda: all(job(id).state != "RUNNING" for id in ids))
    assert [job(id).state for id in others] == ["ENDED"] * 4
    assert "os._exit()" in job(others[2]).detail
    assert (job(last).state, job(last).error) == ("FAILED", "SyntaxError: invalid syntax")
    assert "failed" in cluster.roost("history", last).stdout


def test_an_actor_that_failed_is_told_from_one_that_ended_well(cluster):
    @roost.remote
    class Model:
        def __init__(self, weights):
            raise OSError("no weights\nat this path")

        def ping(self):
            pass

    with driving(cluster):
        crashed, killed = Caller.remote(), Caller.remote()
        broken = Model.options(name="shop/Model#replica-1a-2b3c").remote(1)
        starved = Model.remote(named("fetch")(int, "x"))
        refs = [crashed.call.remote(os._exit, 3), broken.ping.remote(), starved.ping.remote()]
        roost.wait(refs, num_returns=3)
        roost.kill(killed)
        ids = [each._actor_id.hex() for each in (crashed, broken, killed)]
        actors = {actor.id: actor for actor in cluster.control.GetStatus().actors}
        shown = [(actors[id].failed, actors[id].cause) for id in ids]
        assert shown == [(True, "EXIT"), (True, "EXCEPTION"), (False, "")]
        assert actors[ids[1]].error == "OSError: no weights\nat this path"
        (call_of_broken,) = tasks(cluster, refs[1].hex()).tasks
        assert call_of_broken.error.splitlines()[0].endswith(": OSError: no weights")
        assert chain(cluster, refs[0].hex()) == [
            ("task", "Caller.call", "EXIT"),
            ("actor", "Caller", "EXIT"),
        ]
        assert chain(cluster, "2b3c") == [("actor", "shop/Model#replica-1a-2b3c", "EXCEPTION")]
        assert chain(cluster, refs[2].hex())[-1] == ("task", "fetch", "EXCEPTION")
        assert not chain(cluster, ids[2])
        assert counts(tasks(cluster, job_id()))["Model.__init__"] == (0, 0, 0, 2, 0)


def test_why_shows_the_last_output_of_a_command_and_hides_the_token(cluster):
    cluster.roost("submit", "--name", "early", "--", "sh", "-c", "echo no such file; exit 4")
    page = cluster.roost("why", "early").stdout
    assert "job early failed: EXIT" in page and "Its last output:\n  no such file" in page
    with driving(cluster):
        roost.wait([ref := named("leak")(int, cluster.token)])
        assert f"`roost why {ref.hex()}`" in cluster.roost("why", job_id()).stdout
        job = job_id()
    cluster.run(*script(cluster, f"import roost; roost.init(); int({cluster.token!r})"))
    ask = cluster.control
    answers = tasks(cluster, job), ask.Why(id="leak"), ask.GetStatus(), ask.GetHistory()
    for answer in answers:
        assert "ValueError" in str(answer) and cluster.token not in str(answer)


def test_a_functions_name_goes_before_the_start_of_an_id(cluster):
    with driving(cluster):
        roost.get([named(name := job_id()[:6])(int), named("other")(int)])
        assert list(counts(tasks(cluster, name))) == [name]
        assert len(counts(tasks(cluster, job_id()[:7]))) == 2


def test_a_node_that_leaves_in_order_loses_no_record(cluster):
    def submit_one():
        return roost.get(named("inner")(int)), node_id()

    with driving(cluster):
        _, spot = roost.get(named("outer", resources={"spot": 1}, num_cpus=0)(submit_one))
        cluster.control.DrainNode(node_id=spot)
        wait_until(lambda: not any(n["Alive"] for n in roost.nodes() if n["NodeID"] == spot))
        found = tasks(cluster, job_id())
        assert counts(found) == {"outer": (0, 0, 1, 0, 0), "inner": (0, 0, 1, 0, 0)}
        assert not found.partial and not chain(cluster, spot)


def nest(gate):
    roost.get(named("inner", resources={"spot": 1}, num_cpus=0)(until_exists, gate))


def test_a_lost_node_is_the_first_cause_and_its_own_records_are_marked(cluster, tmp_path):
    with driving(cluster):
        on_spot = {"resources": {"spot": 1}, "num_cpus": 0, "max_retries": 0}
        spot = roost.get(named("outer", **on_spot)(node_id))
        ref = named("outer", **on_spot)(nest, tmp_path / "never")
        wait_until(lambda: counts(tasks(cluster, job_id())).get("inner") == (0, 1, 0, 0, 0))
        os.kill(raylet_pid(cluster, spot), signal.SIGKILL)
        roost.wait([ref])
        task, node = cluster.control.Why(id=ref.hex()).failure
        assert (task.cause, task.node_id, node.kind, node.id) == ("NODE_LOST", spot, "node", spot)
        found = tasks(cluster, job_id(), states=["FAILED"])
        assert (found.partial, found.lost_node_ids) == (True, [spot])
        assert {each.name: each.lost for each in found.summary} == {"outer": 0, "inner": 1}
        assert [each.cause for each in found.tasks] == ["NODE_LOST", "RECORD_LOST"]
