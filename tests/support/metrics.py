"""Scrapes the metrics of a virtual cluster, for the tests of metrics and of alert rules."""

import asyncio
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from roost.core.views.answers import StateReader
from roost.metrics.exposition import MetricsCollector
from roost.metrics.gauges import read_gauges
from roost.v1.control_plane_pb2 import GetMetricsResponse
from roost_dashboard.metrics import scrape

RULES = Path(__file__).parents[2] / "deploy" / "prometheus"


def scraped(cluster):
    """Return the text that the dashboard would serve as this cluster's metrics."""

    async def get_metrics():
        gauges = read_gauges(StateReader(cluster.state, cluster.now_ms))
        return GetMetricsResponse(text=MetricsCollector(gauges, {}, []).text())

    return asyncio.run(scrape(get_metrics)).decode()


def samples(text, name=None):
    """Return the samples in a scrape: all of them, or those with this name."""
    found = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return [each for each in found if name in (None, each.name)]
