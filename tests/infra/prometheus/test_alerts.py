"""Tests the alert rules, run by promtool on what virtual clusters' metrics say over time."""

import shutil

import pytest

from tests.infra.prometheus.scrapes import PER_MINUTE, SCRAPE_S, Scrapes, promtool
from tests.support.metrics import scraped
from tests.support.sample_history import cluster_of

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="it needs `make promtool`")

# The metrics that a virtual cluster keeps up.
WAITS = ("roost_waiting", "roost_oldest_waiting_seconds", "roost_placement_seconds_count")
STUCK, SLOW = "RoostWorkIsStuck", "RoostWorkIsSlowToStart"


class Watched(Scrapes):
    """A virtual cluster that may have one worker, and the scrapes of its metrics."""

    def __init__(self, folder):
        super().__init__(folder)
        self.cluster = cluster_of(w={"resources": {"CPU": 1}, "max_workers": 1})
        self.add(scraped(self.cluster), WAITS)

    def wait(self, minutes, before_each_scrape=lambda: None):
        for _ in range(minutes * PER_MINUTE):
            self.cluster.wait(SCRAPE_S)
            before_each_scrape()
            self.cluster.settle()
            self.add(scraped(self.cluster), WAITS)


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path)


def test_the_rules_pass_their_own_tests():
    promtool("test", "rules", "alerts.test.yml")


def test_hostile_names_leave_the_metrics_well_formed():
    name = 'a"} 1\nroost_up 0 \\ é'
    cluster = cluster_of(w={"resources": {"CPU": 1, name: 1}})
    cluster.join("n", {name * 2: 1})
    promtool("check", "metrics", given=scraped(cluster))


def test_an_alert_holds_through_the_retries_of_a_launch_and_ends_with_the_fault(watched):
    cluster = watched.cluster
    cluster.provider.start_ms = 10**9
    cluster.tasks("train", {"CPU": 1})

    def exit_while_booting():
        for id, (_, launched_ms) in cluster.provider.launched.items():
            if cluster.now_ms - launched_ms >= 45_000:
                cluster.provider.exited.add(id)

    watched.wait(14, exit_while_booting)
    watched.expect(STUCK)
    watched.wait(26, exit_while_booting)
    watched.expect(STUCK, SLOW, throughout=18)
    cluster.provider.start_ms = 10_000
    while cluster.why():
        watched.wait(1)
    watched.wait(6)
    watched.expect()
    watched.check()


def test_launches_that_hang_until_their_deadline_raise_an_alert(watched):
    watched.cluster.provider.hangs.append("w")
    watched.cluster.tasks("train", {"CPU": 1})
    watched.wait(32)
    watched.expect(SLOW, throughout=10)
    watched.check()


def test_a_fault_of_a_few_minutes_raises_nothing(watched):
    watched.cluster.provider.refuses["w"] = "no capacity"
    watched.cluster.tasks("train", {"CPU": 1})
    watched.wait(2)
    watched.cluster.provider.refuses.clear()
    watched.wait(10)
    watched.expect(throughout=12)
    watched.check()


def test_a_backlog_that_drains_through_one_lease_raises_nothing(watched):
    watched.cluster.tasks("map", {"CPU": 1}, count=1000, takes=300)
    watched.wait(70)
    watched.expect(throughout=70)
    watched.check()


def test_a_queue_behind_work_that_never_ends_raises_an_alert(watched):
    watched.cluster.tasks("hung", {"CPU": 1}, count=3)
    watched.wait(70)
    watched.expect("RoostQueueIsNotMoving")
    watched.check()
