"""Tests the alert rules, run by promtool on all the metrics of `roost dashboard --ray`."""

import asyncio
import contextlib
import shutil

import pytest

from roost.ray_cluster import connection as calls
from roost.system.errors import ClusterError
from roost_dashboard.metrics import scrape
from tests.infra.prometheus.scrapes import PER_MINUTE, SCRAPE_S, Scrapes, promtool
from tests.ray_cluster.replay import Replay
from tests.ray_cluster.watching import VirtualDashboard

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="it needs `make promtool`")


class WatchedRay(Scrapes):
    """A recorded Ray cluster, and the scrapes of its dashboard."""

    def __init__(self, folder, ray, cluster):
        super().__init__(folder)
        self.ray, self.dashboard = ray, VirtualDashboard(ray, cluster)
        self.add(self.dashboard.poll().scraped())

    def wait(self, minutes, before_each_scrape=lambda: None):
        for _ in range(minutes * PER_MINUTE):
            before_each_scrape()
            self.add(self.dashboard.poll(SCRAPE_S).scraped())


@pytest.fixture
def watch(tmp_path):
    """Give a function that watches a recording. What is expected of it is checked at the end."""
    with contextlib.ExitStack() as stack:

        def watch(recording, cluster=None):
            ray = stack.enter_context(contextlib.closing(Replay(recording)))
            watched = WatchedRay(tmp_path, ray, cluster)
            stack.callback(watched.check)
            return watched

        yield watch


def test_a_misspelt_resource_can_never_run(watch):
    watched = watch("misspelt_resource", "mixed")
    promtool("check", "metrics", given=watched.dashboard.scraped())
    watched.wait(3)
    watched.expect("RoostWorkCanNeverRun")


def test_a_missed_placement_is_stuck_until_the_group_is_removed(watch):
    watched = watch("fractional_gpus")
    watched.wait(7)
    watched.expect("RoostWorkIsStuck")
    watched.wait(14)
    watched.expect("RoostWorkIsStuck", "RoostWorkIsSlowToStart")
    with contextlib.closing(Replay("nothing_waits")) as calm:
        watched.ray.replies = calm.replies
        watched.wait(6)
    watched.expect()


@pytest.mark.parametrize("has_autoscaler", [True, False])
def test_what_ray_lacks_raises_nothing(watch, has_autoscaler):
    watched = watch("nothing_waits", "uneven")
    if not has_autoscaler:
        watched.ray.status.ClearField("scaling")
    watched.wait(20)
    watched.expect(throughout=20)


def test_an_old_queue_of_steady_length_raises_an_alert_only_once_it_stands_still(watch):
    watched = watch("busy", "mixed")
    dashboard, usage = watched.dashboard, watched.ray.status.usage
    # Only the queued tasks are kept.
    usage.ClearField("floors")
    usage.requests.remove(min(usage.requests, key=lambda each: each.count))
    watched.ray.reply(calls.ACTORS).ClearField("actors")
    watched.wait(10, lambda: dashboard.submit_tasks_at(dashboard.now_ms - 7_200_000))
    watched.expect(throughout=10)
    watched.wait(67)
    watched.expect("RoostQueueIsNotMoving")


def test_failing_launches_and_a_silent_autoscaler_raise_alerts(watch):
    watched = watch("nothing_waits", "uneven")
    name = watched.dashboard.status["node_types"][-1]["name"]
    failures = watched.ray.status.scaling.failures
    watched.wait(2, lambda: failures.add(node_type=name, failed_s=watched.dashboard.now_ms // 1000))
    watched.expect("RoostLaunchesFail")
    watched.ray.autoscaler_turns = False
    watched.wait(16)
    watched.expect("RoostAutoscalerIsDown")


def test_a_ray_that_does_not_answer_raises_only_that(watch):
    async def unanswered():
        raise ClusterError("no Ray GCS answers")

    watched = watch("busy", "mixed")
    for _ in range(2 * PER_MINUTE):
        watched.add(asyncio.run(scrape(unanswered)).decode())
    watched.expect("RoostClusterIsDown")
