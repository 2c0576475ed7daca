"""Builds what Prometheus reads at /metrics: the GCS leader's metrics, and whether it answered."""

import asyncio
from collections.abc import Awaitable, Callable

import grpc
import structlog
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Gauge, generate_latest

from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetMetricsResponse

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
# Well within the 10 s that Prometheus waits by default, and longer than a failover.
_SCRAPE_TIMEOUT_S = 5.0

log = structlog.get_logger()


async def scrape(get_metrics: Callable[[], Awaitable[GetMetricsResponse]]) -> bytes:
    """Return the metrics as text.

    If the cluster does not answer, that is `roost_up 0` alone, as old figures would mislead.
    """
    registry = CollectorRegistry()
    up = Gauge("roost_up", "1 if the cluster's leader answered this scrape.", registry=registry)
    try:
        async with asyncio.timeout(_SCRAPE_TIMEOUT_S):
            text = (await get_metrics()).text
    except (grpc.RpcError, ClusterError, TimeoutError) as error:
        log.debug("the cluster did not answer a scrape", cause=str(error))
        return generate_latest(registry)
    up.set(1)
    return generate_latest(registry) + text.encode()
