"""Tests the metrics' names and bounds, the alert rules that use them, and throttled reads."""

import asyncio
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from roost.core.model.quantities import ONE
from roost.metrics.exposition import MAX_RESOURCES
from roost.metrics.series import MAX_NODE_TYPES, OTHER_TYPES
from roost.system.errors import Unavailable
from roost_dashboard.metrics import scrape
from roost_gcs.throttled_read import ThrottledRead
from tests.support.metrics import RULES, samples, scraped
from tests.support.sample_history import cluster_of, night

TOP = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def idle():
    return scraped(cluster_of(w={"resources": {"CPU": 1}}))


def test_every_series_that_a_rule_names_is_there_before_anything_happens(idle):
    groups = YAML(typ="safe").load(RULES / "alerts.yml")["groups"]
    rules = " ".join(rule["expr"] for group in groups for rule in group["rules"])
    selectors = re.findall(r"(roost_\w+)(?:\{(.*?)\})?", rules)
    assert len(selectors) > 5
    for name, labels in selectors:
        found = {pair for each in samples(idle, name) for pair in each.labels.items()}
        assert samples(idle, name), name
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', labels):
            assert {(label, value) for value in values.split("|")} <= found, name


def test_the_manual_lists_just_the_metrics_that_there_are(idle):
    page = (TOP / "docs/operating/monitoring.md").read_text()
    section = page.partition("\n## Metrics\n")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `(roost_\w+)`", section, re.M)
    assert sorted(listed) == sorted(re.findall(r"^# TYPE (\w+)", idle, re.M))


def test_waiting_work_is_counted_by_reason_and_no_label_has_its_name():
    text = scraped(night().cluster)
    waiting = {(*s.labels.values(), s.value) for s in samples(text, "roost_waiting") if s.value}
    assert waiting == {
        ("never", "NO_NODE_TYPE", 1),
        ("stuck", "LAUNCH_FAILING", 1),
        ("stuck", "WAITING_FOR_GROUP", 1),
    }
    ages = {s.labels["outlook"]: s.value for s in samples(text, "roost_oldest_waiting_seconds")}
    assert (ages["never"], ages["queued"]) == (50, 0)
    values = {value for each in samples(text) for value in each.labels.values()}
    assert not values & {"huge", "ring", "phoenix", "main", "w-1"}


def test_names_of_resources_and_node_types_are_capped():
    cluster = cluster_of(**{f"t{number}": {"resources": {"CPU": 1}} for number in range(70)})
    cluster.join("n", {f'odd "{number}"\\': ONE for number in range(70)})
    cluster.tasks("typo", {"GPUs": 1})
    cluster.settle()
    text = scraped(cluster)
    resources = {each.labels["resource"] for each in samples(text, "roost_resource_used")}
    assert len(resources) == MAX_RESOURCES
    assert {"CPU", "GPU", 'odd "0"\\'} <= resources - {"GPUs"}
    assert samples(text, "roost_resources_omitted")[0].value == 73 - MAX_RESOURCES
    types = {each.labels["node_type"] for each in samples(text, "roost_launches_total")}
    assert len(types - {OTHER_TYPES}) == len(types) - 1 == MAX_NODE_TYPES


def test_a_cluster_that_does_not_answer_is_scraped_as_down():
    async def get_metrics():
        raise Unavailable("no GCS leads the cluster")

    found = samples(asyncio.run(scrape(get_metrics)).decode())
    assert [(each.name, each.value) for each in found] == [("roost_up", 0)]


async def test_those_who_ask_together_share_one_read_and_a_later_one_gets_its_own():
    reads = iter(range(10))
    throttled = ThrottledRead(lambda reader: next(reads))

    async def leader_reads(read):
        await asyncio.sleep(0)
        return read(None)

    assert await asyncio.gather(*(throttled.ask(leader_reads) for _ in range(20))) == [0] * 20
    assert await throttled.ask(leader_reads) == 1


async def test_one_who_asks_while_an_answer_is_on_its_way_is_not_given_it():
    reads, was_read, may_return = iter(range(10)), asyncio.Event(), asyncio.Event()
    throttled = ThrottledRead(lambda reader: next(reads))

    async def leader_reads(read):
        answer = read(None)
        was_read.set()
        await may_return.wait()
        return answer

    early = asyncio.create_task(throttled.ask(leader_reads))
    await was_read.wait()
    late = asyncio.create_task(throttled.ask(leader_reads))
    may_return.set()
    assert (await early, await late) == (0, 1)
