"""Defines the dashboard's routes: the page's files, the JSON that the page reads, and /metrics.

Of these, only /metrics is an interface that users may rely on. Every route needs the key.
`ray_jobs` adds its own.
"""

import asyncio
import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from google.protobuf.message import Message
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from roost.rpc.as_json import to_json
from roost.system.concurrency import first_to_end
from roost.v1 import control_plane_pb2 as api
from roost.v1.cost_pb2 import GetCostRequest
from roost.v1.history_pb2 import Time
from roost.v1.logs_pb2 import ReadLogsRequest
from roost.v1.stacks_pb2 import GetStacksRequest
from roost.v1.tasks_pb2 import ListTasksRequest
from roost_dashboard.control_plane_client import ControlPlaneClient
from roost_dashboard.errors import HttpError
from roost_dashboard.logs import logs_json
from roost_dashboard.metrics import CONTENT_TYPE, scrape
from roost_dashboard.ray_jobs.routes import job_routes
from roost_dashboard.shared_cache import SharedCache

STATIC = Path(__file__).with_name("static")
# Well under the GCS's own limit, so that viewers cannot crowd out `roost history`.
MAX_OPEN_QUESTIONS = 16
_PRESENT_TIMEOUT_S = 20.0
# A question about the past may read the whole log.
_PAST_TIMEOUT_S = 900.0
_CHECK_CLUSTER_S = 2.0
_GZIP_LEVEL = 3
_JSON = "application/json"
_MAX_TIME_MS = 2**63 - 1
_MAX_COUNT = 2**32 - 1


def application(cluster: ControlPlaneClient) -> Starlette:
    """Return the ASGI application that serves the page, its API and /metrics."""
    endpoints = _Endpoints(cluster)
    return page_application(
        [
            Route("/api/status", endpoints.status),
            Route("/api/history", endpoints.history),
            Route("/api/logs", endpoints.logs),
            Route("/api/timeline", endpoints.timeline),
            Route("/api/cost", endpoints.cost),
            Route("/api/tasks", endpoints.tasks),
            Route("/api/why", endpoints.why),
            Route("/api/stacks", endpoints.stacks),
            Route("/metrics", endpoints.metrics),
            *job_routes(cluster),
        ]
    )


def page_application(routes: list[BaseRoute]) -> Starlette:
    """Return an ASGI application that serves these routes, and the page's files."""
    files = StaticFiles(directory=STATIC)

    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app = Starlette(
        routes=[*routes, Route("/", page), Mount("/static", files)],
        middleware=[Middleware(GZipMiddleware, compresslevel=_GZIP_LEVEL)],
        exception_handlers=dict.fromkeys((HttpError, HTTPException, Exception), _error_response),
    )
    app.router.redirect_slashes = False
    return app


class _Endpoints:
    """The routes that ask the cluster. Answers about the present are shared among viewers."""

    def __init__(self, cluster: ControlPlaneClient) -> None:
        self._cluster = cluster
        self._status, self._metrics = SharedCache(self._ask_status), SharedCache(self._ask_metrics)
        self._open_questions = 0

    async def status(self, request: Request) -> Response:
        if at := _QueryParameters(request, "at").time("at"):
            return await self._ask_about_past(request, "GetStatus", api.GetStatusRequest(at=at))
        return Response(await self._status.get(), media_type=_JSON)

    async def history(self, request: Request) -> Response:
        query = _QueryParameters(request, "id", "since", "until", "limit")
        question = api.GetHistoryRequest(
            id=request.query_params.get("id", ""),
            since=query.time("since"),
            until=query.time("until"),
            limit=query.count("limit"),
        )
        return await self._ask_about_past(request, "GetHistory", question)

    async def timeline(self, request: Request) -> Response:
        query = _QueryParameters(request, "since", "last", "until", "max_points")
        question = api.GetTimelineRequest(
            since=query.time("since") or query.ago("last"),
            until=query.time("until"),
            max_points=query.count("max_points"),
        )
        return await self._ask_about_past(request, "GetTimeline", question)

    async def cost(self, request: Request) -> Response:
        query = _QueryParameters(request, "by", "since", "last", "until", "limit")
        question = GetCostRequest(
            by=request.query_params.get("by", ""),
            since=query.time("since") or query.ago("last"),
            until=query.time("until"),
            limit=query.count("limit"),
        )
        return await self._ask_about_past(request, "GetCost", question)

    async def tasks(self, request: Request) -> Response:
        question = ListTasksRequest(
            id=request.query_params.get("id", ""),
            limit=_QueryParameters(request, "id", "limit", "state").count("limit"),
            states=filter(None, request.query_params.getlist("state")),
        )
        return await self._ask_about_past(request, "ListTasks", question)

    async def why(self, request: Request) -> Response:
        at = _QueryParameters(request, "id", "at").time("at")
        question = api.WhyRequest(id=request.query_params.get("id", ""), at=at)
        return await self._ask_about_past(request, "Why", question)

    async def logs(self, request: Request) -> Response:
        query = _QueryParameters(request, "id", "cursor", "tail", "workers")
        given = request.query_params
        question = ReadLogsRequest(
            id=given.get("id", ""),
            after_cursor=given.get("cursor", ""),
            tail_lines=query.count("tail") if given.get("tail") else None,
            workers=bool(query.count("workers")),
            # A job that prints its variables would otherwise let the read-only key run code.
            hide_secrets=True,
        )
        reply = await self._cluster.ask("ReadLogs", question, _PRESENT_TIMEOUT_S)
        return Response(await asyncio.to_thread(logs_json, reply), media_type=_JSON)

    async def stacks(self, request: Request) -> Response:
        _QueryParameters(request, "id")
        question = GetStacksRequest(id=request.query_params.get("id", ""))
        return await self._ask_about_past(request, "GetStacks", question)

    async def metrics(self, request: Request) -> Response:
        return Response(await scrape(self._metrics.get), media_type=CONTENT_TYPE)

    async def _ask_status(self) -> bytes:
        return await self._ask("GetStatus", api.GetStatusRequest(), _PRESENT_TIMEOUT_S)

    async def _ask_metrics(self) -> Any:
        return await self._cluster.ask("GetMetrics", api.GetMetricsRequest(), _PRESENT_TIMEOUT_S)

    async def _ask(self, method: str, question: Message, timeout_s: float) -> bytes:
        reply = await self._cluster.ask(method, question, timeout_s)
        return await asyncio.to_thread(_json_bytes, reply)

    async def _ask_about_past(self, request: Request, method: str, question: Message) -> Response:
        """Answer a question that makes the GCS read its log.

        The call is cancelled if the viewer leaves, as when the slider moves on, or the cluster
        fails.
        """
        if self._open_questions >= MAX_OPEN_QUESTIONS:
            message = f"{MAX_OPEN_QUESTIONS} questions about the past are open, which is the limit"
            raise HttpError(HTTPStatus.TOO_MANY_REQUESTS, message)
        self._open_questions += 1
        asking = asyncio.create_task(self._ask(method, question, _PAST_TIMEOUT_S))
        try:
            await first_to_end(asking, _until_viewer_leaves(request), self._until_cluster_fails())
        finally:
            self._open_questions -= 1
        return Response(asking.result(), media_type=_JSON)

    async def _until_cluster_fails(self) -> NoReturn:
        """Poll the status, and raise `HttpError` once that fails.

        Without a quick call beside it, a long answer and a frozen leader look the same.
        """
        while True:
            await asyncio.sleep(_CHECK_CLUSTER_S)
            await self._status.get()


class _QueryParameters:
    """A request's query, in which unknown names are refused and empty values ignored."""

    def __init__(self, request: Request, *known: str) -> None:
        self._given = request.query_params
        for name in self._given.keys() - known:
            message = f"there is no parameter {name[:100]!r} here, only {', '.join(known)}"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)

    def time(self, name: str) -> Time | None:
        unix_ms = self._number(name, _MAX_TIME_MS, "milliseconds since the Unix epoch")
        return None if unix_ms is None else Time(unix_ms=unix_ms)

    def ago(self, name: str) -> Time | None:
        ago_ms = self._number(name, _MAX_TIME_MS, "a number of milliseconds")
        return None if ago_ms is None else Time(ago_ms=ago_ms)

    def count(self, name: str) -> int:
        return self._number(name, _MAX_COUNT, f"a count up to {_MAX_COUNT:,}") or 0

    def _number(self, name: str, maximum: int, meaning: str) -> int | None:
        if not (text := self._given.get(name)):
            return None
        if not re.fullmatch("[0-9]{1,19}", text) or int(text) > maximum:
            message = f"{name} is {text[:100]!r}, and must be {meaning}, as a whole number"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        return int(text)


def _json_bytes(reply: Message) -> bytes:
    return json.dumps(to_json(reply), separators=(",", ":")).encode()


async def _until_viewer_leaves(request: Request) -> NoReturn:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "the viewer has left")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = HttpError(HTTPStatus.NOT_FOUND, "the dashboard has nothing at this path")
    if not isinstance(error, HttpError):
        error = HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, "the dashboard failed: see its log")
    return error.response()
