"""Tests metrics, the timeline and `status --watch` on one real cluster, through a failover."""

import json
import os
import pty
import signal
import termios
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from roost.core.fold import apply_batch
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Batch
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import resign, take_leadership
from roost.store.log import LOG_FORMAT, Log
from roost.store.log_errors import Fenced
from roost.store.metric_totals import load_totals
from roost.system.clock import cluster_clock
from roost_gcs.metrics.counters import Counters
from tests.support.control_client import Control, cluster_file, shape
from tests.support.sample_history import night
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def busy(start_module_cluster):
    """Give a cluster in which `hog` runs on a worker launched for it, and `huge` can never run."""
    file = cluster_file({"resources": {"CPU": 2}, "max_workers": 1})
    cluster = start_module_cluster(file, "--gcs-replicas", 2)
    control = Control(cluster.address, cluster.token)
    control.SubmitJob(name="hog", command=["sleep", "600"], shape=shape(CPU=1))
    control.SubmitJob(name="huge", command=["true"], shape=shape(CPU=9))
    wait_until(lambda: control.reasons() == ["NO_NODE_TYPE"])
    wait_until(lambda: any(each.reason for each in control.GetHistory(id="huge").events))
    return SimpleNamespace(cluster=cluster, control=control)


def metrics(control):
    families = text_string_to_metric_families(control.GetMetrics().text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def leader_pid(control):
    status = control.status()
    return status and next((each.pid for each in status.services if each.leader), None)


def next_line(process, wanted):
    """Read up to a matching line. If none comes, the test's own timeout ends the wait."""
    return next(line for line in map(json.loads, process.stdout) if wanted(line))


def test_the_status_says_who_holds_what_and_how_far_followers_lag(busy):
    def lags():
        services = busy.cluster.status()["services"]
        return {(s["role"], s["leader"]) for s in services if s["lag_s"] is not None}

    wait_until(lambda: lags() == {("gcs", False), ("autoscaler", False)})
    (holder,) = [each for node in busy.cluster.status()["nodes"] for each in node["holders"]]
    assert (holder["kind"], holder["name"], holder["resources"]) == ("job", "hog", {"CPU": 1})


def test_counters_the_timeline_and_a_watch_go_on_through_a_failover(busy):
    control, watch = busy.control, busy.cluster.spawn_roost("status", "--watch", "--json")
    assert next_line(watch, lambda line: "waiting" in line)["waiting"][0]["name"] == "huge"
    before, old = metrics(control), wait_until(lambda: leader_pid(control))
    assert before["roost_launches_total", "worker"] == 1
    assert before["roost_placement_seconds_count", "job"] == 1
    assert before["roost_waiting", "never", "NO_NODE_TYPE"] == 1
    assert before["roost_append_seconds_count",] >= 4

    os.kill(old, signal.SIGKILL)
    wait_until(lambda: leader_pid(control) not in (None, old))
    after = metrics(control)
    counters = [key for key in before if key[0].endswith(("_total", "_bucket", "_count", "_sum"))]
    assert all(after[key] >= before[key] for key in counters)
    assert after["roost_launches_total", "worker"] == 1
    points = control.GetTimeline().points
    assert (points[-1].waiting, points[-1].used) == ({"never": 1}, {"CPU": 1})
    assert (points[-1].wanted, points[-1].nodes) == ({"CPU": 9}, 2)
    next_line(
        watch, lambda line: any(s["leader"] and s["pid"] != old for s in line.get("services", ()))
    )
    watch.send_signal(signal.SIGINT)
    assert "Traceback" not in watch.communicate()[1]
    assert watch.returncode == 130


def test_a_watch_into_a_pipe_writes_plain_pages(busy):
    watch = busy.cluster.spawn_roost("status", "--watch")
    page = ""
    while "fix: " not in page:
        page += next(watch.stdout)
    assert page.startswith("--- 2")
    assert "\x1b" not in page
    watch.terminate()


def test_a_watch_on_a_terminal_opens_on_what_waits_and_gives_the_screen_back(busy):
    outer, inner = pty.openpty()
    termios.tcsetwinsize(inner, (8, 100))
    terminal = {"stdin": inner, "stdout": inner, "env": {"TERM": "xterm", "LINES": ""}}
    watch = busy.cluster.spawn_roost("status", "--watch", **terminal)
    os.close(inner)

    def read_until(words):
        seen = b""
        while words not in seen:
            seen += os.read(outer, 65536)
        return seen

    try:
        assert b"NO_NODE_TYPE" in read_until(b"more lines below")
        termios.tcsetwinsize(outer, (60, 100))
        read_until(b"RUNNING")
        watch.send_signal(signal.SIGINT)
        read_until(b"\x1b[?1049l")
        assert watch.wait() == 130
    finally:
        os.close(outer)


def test_a_watch_waits_for_a_cluster_and_ends_with_its_reader(sandbox):
    watch = sandbox.spawn_roost("status", "--watch", "--json")
    for _ in range(2):
        assert "no cluster is running" in json.loads(watch.stdout.readline())["error"]
    watch.stdout.close()
    assert watch.stderr.read() == ""


def test_a_watch_of_the_past_is_refused(sandbox):
    done = sandbox.roost("status", "--watch", "--at", "5m")
    assert (done.returncode, "cannot go with --at" in done.stderr) == (2, True)


async def test_lag_is_the_age_of_the_oldest_batch_not_applied(redis_url):
    store = await ClusterStore.connect(redis_url, "default")
    log, epoch = Log(store), (await take_leadership(store, "here")).epoch
    for sequence, age_s in ((1, 7200), (2, 3600)):
        stamps = {
            "sequence": sequence,
            "epoch": epoch,
            "time_ms": cluster_clock.now_ms() - age_s * 1000,
        }
        await log.append(Batch(format=LOG_FORMAT, **stamps), {})
    assert [await log.lag_s(applied) // 3600 for applied in range(3)] == [2, 1, 0]
    await store.close()


async def test_each_leader_counts_on_from_the_last_and_a_fenced_one_stores_nothing(redis_url):
    store, log = await ClusterStore.connect(redis_url, "default"), night().cluster.log
    await store.redis.command("SET", store.key("totals"), "damaged")
    for leaders in (1, 2):
        state, leadership = State(), await take_leadership(store, "here")
        counters = Counters(store, state, leadership.epoch)
        for batch in log:
            apply_batch(state, batch)
            counters.appended(batch.events, 0.002)
        totals = await counters.totals()
        assert (totals["launches", "w"], totals["launch_failures", "w"]) == (3 * leaders, leaders)
        assert totals["placement", "group", "15.0"] == leaders
        assert totals["placement", "group", "sum"] == 10 * leaders
        assert totals["append", "", "0.0025"] == len(log) * leaders
        await resign(store, leadership)
    await take_leadership(store, "elsewhere")
    counters.appended([], 0.002)
    with pytest.raises(Fenced):
        await counters.totals()
    assert await load_totals(store) == totals
    await store.close()
