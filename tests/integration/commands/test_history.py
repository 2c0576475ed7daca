"""Tests `roost history`, `--at`, `roost cost` and `roost export`, on real clusters."""

import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from roost.history.export_file import HEADER
from roost.v1.history_pb2 import Time
from roost_gcs.history.pool import MAX_AT_ONCE
from tests.support.control_client import Control, cluster_file, shape, without_measurements
from tests.support.waiting import wait_until

# The driver puts secrets, which all begin with MARK, in code, arguments and environment values.
DRIVER = """
import roost

roost.init(runtime_env={"env_vars": {"A": "MARK-job-env"}})

@roost.remote(runtime_env={"env_vars": {"B": "MARK-task-env"}})
def resize(word):
    return "MARK-task-code"

@roost.remote(num_cpus=1)
class Loader:
    def __init__(self, word):
        raise ValueError(word + "MARK-actor-code")
    def ping(self):
        pass

for _ in range(30):
    roost.get(resize.remote("MARK-task-argument"))
broken = {"pip": ["/MARK-requirement/MARK-1.0-py3-none-any.whl", "--no-index"]}
for options in ({}, {"runtime_env": broken}):
    try:
        actor = Loader.options(**options).remote("MARK-actor-argument")
        roost.get(actor.ping.remote())
    except Exception as error:
        print(type(error).__name__)
"""


def now_ms():
    return time.time_ns() // 1_000_000


def ended(control, id):
    return [*control.ReadJobOutput(job_id=id, follow=True)][-1].job.state


@pytest.fixture(scope="module")
def night(start_module_cluster):
    """Give a cluster whose work has ended, where `train` waited behind a job with no name."""
    worker = {"resources": {"CPU": 1}, "max_workers": 1, "node_config": {"key": "MARK-node"}}
    cluster = start_module_cluster(cluster_file(worker | {"price": 3600}))
    control = Control(cluster.address, cluster.token)
    folder = cluster.folder / "MARK-folder"
    folder.mkdir()
    hog = ["sh", "-c", "sleep 600", "MARK-argument"]
    secrets = {"env": {"MARK_NAME": "MARK-value"}, "working_dir": str(folder)}
    control.SubmitJob(job_id="hog", command=hog, shape=shape(CPU=1), **secrets)
    wait_until(lambda: control.workers() and not control.reasons())
    control.SubmitJob(job_id="a1", name="train", command=["MARK-program"], shape=shape(CPU=1))
    wait_until(lambda: any(e.reason == "BUSY" for e in control.GetHistory(id="train").events))
    then = without_measurements(control.GetStatus())
    wait_until(lambda: now_ms() > then.time_ms)
    control.CancelJob(job_id="hog")
    assert ended(control, "a1") == "FAILED"
    done = cluster.run(sys.executable, cluster.write("driver.py", DRIVER), "MARK-argv")
    assert done.returncode == 0, done.stderr
    control.SubmitJob(job_id="a2", name="\x1b[31m[red]big", command=["true"], shape=shape(CPU=9))
    wait_until(lambda: any(e.reason for e in control.GetHistory(id="a2").events))
    file = cluster.folder / "night.roost"
    assert cluster.json("export", file)["bytes"] == file.stat().st_size
    at = f"{then.time_ms / 1000:.3f}"
    return SimpleNamespace(cluster=cluster, control=control, then=then, at=at, file=file)


def test_the_past_is_shown_as_the_present_was(night):
    past = night.control.GetStatus(at=Time(unix_ms=night.then.time_ms))
    past.services.extend(night.then.services)
    assert past == night.then
    (waiting,) = night.cluster.json("why", "train", "--at", night.at)["waiting"]
    assert (waiting["reason"], waiting["detail"]) == ("BUSY", night.then.waiting[0].detail)
    assert "MARK-argument" in waiting["detail"]


def test_a_story_has_its_reasons_launches_places_and_causes(night):
    hog = night.control.GetHistory(id="hog").events
    kinds = ["job_started", "instance_launched", "node_joined", "lease_granted", "job_ended"]
    assert [event.kind for event in hog if not event.reason] == kinds
    page = night.cluster.roost("history", "train").stdout
    for words in ("job train waits: BUSY", "fix: ", "placed on node worker-1", "cannot run"):
        assert words in page
    by_node = night.control.GetHistory(id=night.control.workers()[0].id[:12]).events
    assert by_node[0].description.startswith("instance worker-1 of type worker was launched for")


def test_a_stream_of_tasks_takes_a_few_lines(night):
    events = night.control.GetHistory(id="resize").events
    assert events[0].description == "task resize was submitted by job driver.py, and needs {CPU: 1}"
    assert any(event.kind == "tasks_ran" and event.count > 1 for event in events)
    assert len(events) < 15


def test_an_export_holds_no_code_arguments_or_environment(night):
    live = str(night.control.GetHistory(limit=1000))
    assert all(f"MARK-{place}" in live for place in ("argument", "program", "actor-argument"))
    content = zlib.decompressobj(wbits=31).decompress(night.file.read_bytes()[HEADER.size :])
    assert b"Loader" in content
    assert b"MARK" not in content


def test_an_export_is_read_with_no_cluster(night, sandbox):
    (waiting,) = sandbox.json("why", "--log", night.file, "--at", night.at)["waiting"]
    assert (waiting["name"], waiting["reason"]) == ("train", "BUSY")
    assert "job hog" in waiting["detail"]
    assert "NO_NODE_TYPE (never): job \\x1b[31m[red]big" in (
        sandbox.roost("status", "--log", night.file).stdout
    )
    page = sandbox.roost("history", "--log", night.file).stdout
    assert "job \\x1b[31m[red]big waits: NO_NODE_TYPE" in page
    assert "as its constructor raised an error" in page
    assert not sandbox.state_dir.exists()


def test_a_time_that_is_not_kept_is_refused_with_the_span(night):
    for time_typed, side in (("-2d", "before the start"), ("2999-01-01", "after the end")):
        done = night.cluster.roost("status", "--at", time_typed)
        assert done.returncode == 1
        assert f"{side} of the history, which is kept from 2" in done.stderr


def history_readers(cluster):
    return [each for each in cluster.processes() if "roost_gcs.history.reader" in each.cmdline()]


def test_many_questions_share_a_few_processes_that_may_die(night):
    def ask(_):
        return night.control.Why(at=Time(unix_ms=night.then.time_ms)).waiting[0].reason

    with ThreadPoolExecutor(12) as pool:
        assert set(pool.map(ask, range(24))) == {"BUSY"}
    found = history_readers(night.cluster)
    assert 0 < len(found) <= MAX_AT_ONCE
    for process in found:
        process.kill()
    assert night.cluster.json("why", "--at", night.at)["waiting"][0]["reason"] == "BUSY"


def test_the_cost_is_what_the_story_says_live_and_from_an_export(night, sandbox):
    times = {event.kind: event.time_ms for event in night.control.GetHistory(id="hog").events}
    window = "--since", "2001-01-01", "--until", night.at
    cost = night.cluster.json("cost", *window)
    # The worker costs a dollar a second.
    assert cost["total"] == pytest.approx((night.then.time_ms - times["instance_launched"]) / 1000)
    (hog,) = cost["rows"]
    assert hog["cost"] == pytest.approx((night.then.time_ms - times["lease_granted"]) / 1000)
    assert hog["cost"] + cost["idle"] == pytest.approx(cost["total"])
    hog["name"] = "hog"
    assert sandbox.json("cost", "--log", night.file, *window) == cost
    page = night.cluster.roost("cost", "--since", "2001-01-01").stdout
    for words in ("driver.py", "Idle", "no earlier history is kept", "No price is set for head"):
        assert words in page


def test_an_export_that_cannot_be_written_leaves_nothing(night):
    before = set(night.cluster.folder.iterdir())
    done = night.cluster.roost("export", "missing/file")
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write missing/file: No such file or directory\n",
    )
    assert set(night.cluster.folder.iterdir()) == before


def test_a_trimmed_log_is_read_from_its_oldest_snapshot(start_cluster, sandbox):
    file = cluster_file({"resources": {"CPU": 1}})
    cluster = start_cluster(file, env={"ROOST_HISTORY_SIZE": "4Ki"})
    control, started_ms = Control(cluster.address, cluster.token), now_ms()
    control.SubmitJob(job_id="old", command=["echo", "MARK-argument"], shape=shape(CPU=9))
    for count in range(1, 200):
        control.RequestResources(shapes=[{"shape": shape(licence=1), "count": count}])
    control.RequestResources()

    first = next(control.WatchEvents())
    assert first.sequence > 2
    assert control.GetStatus().kept_since_ms >= first.time_ms > started_ms
    with pytest.raises(grpc.RpcError) as caught:
        next(control.WatchEvents(after_sequence=1))
    assert caught.value.code() is grpc.StatusCode.OUT_OF_RANGE
    assert "kept from batch" in caught.value.details()

    exported = cluster.json("export", "log")["file"]
    story = sandbox.json("history", "old", "--log", cluster.folder / exported)["events"]
    assert [event["reason"] for event in story] == ["", "NO_NODE_TYPE"]
    assert story[0]["description"] == "job old was PENDING when the kept history begins"
    content = (cluster.folder / exported).read_bytes()[HEADER.size :]
    assert b"MARK" not in zlib.decompressobj(wbits=31).decompress(content)
