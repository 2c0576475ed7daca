"""Answers the requests of Ray's Jobs API. `request_guard` lets through only those with the token.

Ray's clients never repeat a request, so each call to the cluster is tried again here while the GCS
changes leader. All of those calls are safe to repeat.
"""

import asyncio
import codecs
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus
from typing import Any

from google.protobuf.message import Message
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from roost.config.job_environment import WHEEL_SUFFIX
from roost.config.ray_jobs import job_info
from roost.core.model.states import JobState
from roost.ray_compat.wheel import API_VERSION
from roost.rpc.message_limits import BATCH_BYTES
from roost.store.jobs.uploads import MAX_CHUNK_BYTES
from roost.system.concurrency import backoff_delays, first_to_end
from roost.v1 import control_plane_pb2 as api
from roost.v1.status_pb2 import Job
from roost_dashboard.control_plane_client import ControlPlaneClient
from roost_dashboard.errors import HttpError
from roost_dashboard.ray_jobs import messages

# Every path of the API starts with one of these.
PATH_PREFIXES = ("/api/version", "/api/packages", "/api/jobs")
_JOBS_API_VERSION = "4"
_CALL_TIMEOUT_S = 20.0
_RETRY_TIMEOUT_S = 20.0
_TAIL_POLL_S = 0.25
_LIVE_STATES = (JobState.PENDING, JobState.RUNNING)


class TailProtocol(WebSocketsSansIOProtocol):
    """Uvicorn's WebSocket protocol, which sends no close frame when the server stops.

    Ray's client takes a close frame with any code for the end of the job, and `ray job submit`
    would then exit with 0. It fails only if the connection drops.
    """

    def shutdown(self) -> None:
        self.transport.abort()


def job_routes(cluster: ControlPlaneClient) -> list[BaseRoute]:
    jobs = _JobEndpoints(cluster)
    return [
        Route("/api/version", jobs.version),
        Route("/api/packages/gcs/{name}", jobs.find_package),
        Route("/api/packages/gcs/{name}", jobs.upload_package, methods=["PUT"]),
        *(Route(path, jobs.list_all) for path in ("/api/jobs/", "/api/jobs")),
        *(Route(path, jobs.submit, methods=["POST"]) for path in ("/api/jobs/", "/api/jobs")),
        Route("/api/jobs/{id}", jobs.info),
        Route("/api/jobs/{id}", jobs.delete, methods=["DELETE"]),
        Route("/api/jobs/{id}/stop", jobs.stop, methods=["POST"]),
        Route("/api/jobs/{id}/logs", jobs.logs),
        WebSocketRoute("/api/jobs/{id}/logs/tail", jobs.tail),
    ]


class _JobEndpoints:
    """One method for each request. What Ray calls a package is an upload."""

    def __init__(self, cluster: ControlPlaneClient) -> None:
        self._cluster = cluster

    async def version(self, request: Request) -> Response:
        versions = {"version": _JOBS_API_VERSION, "ray_version": API_VERSION}
        return JSONResponse(versions | {"ray_commit": "", "session_name": "roost"})

    async def find_package(self, request: Request) -> Response:
        name = request.path_params["name"]
        # A zip file is named after its content, but a wheel that was built again keeps its name.
        if name.endswith(WHEEL_SUFFIX):
            raise HttpError(HTTPStatus.NOT_FOUND, "a wheel is uploaded for each job")
        await self._ask("FindUpload", api.FindUploadRequest(name=name))
        return Response()

    async def upload_package(self, request: Request) -> Response:
        chunk = api.WriteUploadRequest(name=request.path_params["name"])
        async for chunk.data, chunk.more in _chunks(request, MAX_CHUNK_BYTES):
            chunk.upload_id = (await self._ask("WriteUpload", chunk)).upload_id
            chunk.offset += len(chunk.data)
        return Response()

    async def submit(self, request: Request) -> Response:
        async with contextlib.aclosing(_chunks(request, BATCH_BYTES)) as chunks:
            body, has_more = await anext(chunks)
        if has_more:
            message = f"a request may have at most {BATCH_BYTES:,} bytes"
            raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        job = messages.submit_request(body)
        await self._ask("SubmitJob", job)
        return JSONResponse({"job_id": job.submission_id, "submission_id": job.submission_id})

    async def list_all(self, request: Request) -> Response:
        jobs = (await self._ask("ListJobs", api.ListJobsRequest())).jobs
        return await asyncio.to_thread(lambda: JSONResponse(list(map(job_info, jobs))))

    async def info(self, request: Request) -> Response:
        return JSONResponse(job_info(await self._details(request.path_params["id"])))

    async def stop(self, request: Request) -> Response:
        job = await self._submitted(request.path_params["id"])
        stopped = job.state in _LIVE_STATES
        if stopped:
            reply = await self._ask("CancelJob", api.CancelJobRequest(job_id=job.id))
            stopped = reply.job.state == JobState.CANCELLED
        return JSONResponse({"stopped": stopped})

    async def delete(self, request: Request) -> Response:
        job = await self._submitted(request.path_params["id"])
        await self._ask("DeleteJob", api.DeleteJobRequest(job_id=job.id))
        return JSONResponse({"deleted": True})

    async def logs(self, request: Request) -> Response:
        """Answer with the output as one JSON string, piece by piece, as it may be large."""
        job = await self._submitted(request.path_params["id"])

        async def body() -> AsyncIterator[str]:
            yield '{"logs": "'
            async for text in self._output(job.id, follow=False):
                yield json.dumps(text)[1:-1]
            yield '"}'

        return StreamingResponse(body(), media_type="application/json")

    async def tail(self, socket: WebSocket) -> None:
        """Send a job's output from its start, and close once the job has ended."""
        try:
            job = await self._submitted(socket.path_params["id"])
        except HttpError as error:
            await socket.send_denial_response(error.response())
            return
        await socket.accept()
        with contextlib.suppress(WebSocketDisconnect):
            await first_to_end(self._send_output(socket, job.id), _until_client_leaves(socket))

    async def _send_output(self, socket: WebSocket, job_id: str) -> None:
        try:
            async for text in self._output(job_id, follow=True):
                await socket.send_text(text)
        except HttpError as error:
            # The connection then drops with no close frame. See TailProtocol.
            await socket.send_text(f"roost: the rest of the output cannot be read: {error}\n")
        else:
            await socket.close()

    async def _output(self, job_id: str, follow: bool) -> AsyncIterator[str]:
        """Yield a job's stdout and stderr as one text.

        It polls, so that no stream stays open at the GCS for as long as a job lasts. With `follow`
        it waits for a GCS for as long as the client stays.
        """
        request = api.ReadJobOutputRequest(job_id=job_id)
        # A character may be split between two chunks of one stream.
        decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        while True:
            replies = await self._ask("ReadJobOutput", request, persist=follow)
            if text := "".join(decoders[each.stderr].decode(each.data) for each in replies):
                yield text
            request.after_cursor = replies[-1].cursor
            if replies[-1].HasField("job"):
                if not (follow and replies[-1].job.state in _LIVE_STATES):
                    return
                await asyncio.sleep(_TAIL_POLL_S)

    async def _details(self, id: str) -> api.JobDetails:
        reply: api.GetJobResponse = await self._ask("GetJob", api.GetJobRequest(job_id=id))
        return reply.details

    async def _submitted(self, id: str) -> Job:
        job = (await self._details(id)).job
        if not job.command:
            message = f"job {job.id} is a driver, and only a submitted job takes this request"
            raise HttpError(HTTPStatus.BAD_REQUEST, message)
        return job

    async def _ask(self, method: str, request: Message, persist: bool = False) -> Any:
        """Call the GCS. With `persist`, also outwait a busy one, and never give up."""
        deadline_s, pauses_s = time.monotonic() + _RETRY_TIMEOUT_S, backoff_delays()
        while True:
            try:
                return await self._cluster.ask(method, request, _CALL_TIMEOUT_S)
            except HttpError as error:
                if error.status == HTTPStatus.SERVICE_UNAVAILABLE:
                    may_retry = persist or time.monotonic() < deadline_s
                else:
                    may_retry = persist and error.status == HTTPStatus.TOO_MANY_REQUESTS
                if not may_retry:
                    raise
            await asyncio.sleep(next(pauses_s))


async def _chunks(request: Request, size_bytes: int) -> AsyncGenerator[tuple[bytes, bool], None]:
    """Yield a request's body in chunks of this size, each with whether more follows."""
    unsent = bytearray()
    try:
        async for data in request.stream():
            unsent += data
            while len(unsent) > size_bytes:
                yield bytes(unsent[:size_bytes]), True
                del unsent[:size_bytes]
    except ClientDisconnect:
        raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "the client has left") from None
    yield bytes(unsent), False


async def _until_client_leaves(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
