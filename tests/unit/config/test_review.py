"""Tests the warnings about a whole cluster file, such as unreachable types and missing prices."""

import pytest

from roost.config.errors import Unreadable
from roost.config.files.cluster import read_cluster
from roost.config.files.prices import Prices
from roost.config.review import review

WORKER_LINE = 5


def cluster(worker="", other="", top="max_workers: 4"):
    content = f"""\
{top}
available_node_types:
  head: {{resources: {{CPU: 0}}}}
  other: {{node_config: {{InstanceType: m5.large}}, {other}}}
  worker: {{node_config: {{InstanceType: m5.large}}, {worker}}}
"""
    return read_cluster(content.encode(), "c.yaml")


@pytest.mark.parametrize(
    ("worker", "other", "cause", "fix"),
    [
        ("max_workers: 0", "", "its max_workers is 0", "its max_workers to at least 1"),
        ("hosts: 3, max_workers: 2", "", "3 hosts come together", "its max_workers to at least 3"),
        ("hosts: 5, max_workers: 5", "", "max_workers is 4", "max_workers to at least 5"),
        ("", "min_workers: 4", "minimums take 4", "max_workers to at least 5"),
        ("hosts: 2", "min_workers: 3", "minimums take 3", "max_workers to at least 5"),
    ],
)
def test_a_type_that_a_cap_makes_unreachable_is_named(worker, other, cause, fix):
    (finding,) = review(cluster(worker, other))
    assert finding.line == WORKER_LINE
    assert finding.message.startswith("node type worker can never launch")
    assert cause in finding.message
    assert fix in finding.fix


@pytest.mark.parametrize("worker", ["", "suspend: true", "min_workers: 1", "hosts: 3"])
def test_a_type_within_reach_or_suspended_is_not(worker):
    assert list(review(cluster(worker, "min_workers: 1"))) == []


def test_one_missing_price_is_named_as_it_voids_the_others():
    (finding,) = review(cluster(other="price: 1"))
    assert (finding.line, finding.fix) == (
        WORKER_LINE,
        "Give worker a price too, where the others have theirs.",
    )


def prices_of(content):
    spec = Prices.read(content, "p.yaml").applied_to(cluster("price: 9", "price: 8").spec)
    return [node_type.price_micros for node_type in spec.node_types]


def test_a_types_name_beats_its_instance_type_which_beats_the_cluster_file():
    assert prices_of(b"worker: 0\nm5.large: 0.096") == [None, 96_000, 0]
    assert prices_of(b"head: '0.5'\nworker:") == [500_000, 8_000_000, 9_000_000]


def test_a_price_for_an_unknown_name_draws_a_warning():
    prices = Prices.read(b"c5.large: 1\nwoker: 2", "p.yaml")
    (finding,) = prices.warnings([cluster().spec])
    assert (finding.line, finding.fix) == (2, "Rename it to worker.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"[1]", "must be a mapping"),
        (b"a: 1\nb: $2", ":2: b must be a number"),
        (b"a: -1", "cannot be negative"),
        (b"{a: 0,5}", "comma"),
    ],
)
def test_a_wrong_prices_file_is_refused(content, cause):
    with pytest.raises(Unreadable, match=cause):
        Prices.read(content, "p.yaml")
