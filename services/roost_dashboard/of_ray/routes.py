"""Defines the routes of a Ray cluster's dashboard: the same page, its status, and /metrics."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from roost.v1.control_plane_pb2 import GetMetricsResponse
from roost_dashboard.metrics import CONTENT_TYPE, scrape
from roost_dashboard.of_ray.poller import RayPoller
from roost_dashboard.routes import page_application

# Served in place of static/source.js, it makes the page leave out all that Ray lacks.
_SOURCE_JS = "export const OF_RAY = true;\n"


def ray_application(poller: RayPoller) -> Starlette:
    """Return the ASGI application that serves the poller's latest answers."""

    async def source(request: Request) -> Response:
        return Response(_SOURCE_JS, media_type="text/javascript")

    async def status(request: Request) -> Response:
        return Response((await poller.answers()).status_json, media_type="application/json")

    async def get_metrics() -> GetMetricsResponse:
        return GetMetricsResponse(text=(await poller.answers()).metrics_text)

    async def metrics(request: Request) -> Response:
        return Response(await scrape(get_metrics), media_type=CONTENT_TYPE)

    return page_application(
        [
            Route("/static/source.js", source),
            Route("/api/status", status),
            Route("/metrics", metrics),
        ]
    )
