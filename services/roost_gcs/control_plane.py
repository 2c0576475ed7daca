"""Implements the public `ControlPlane` gRPC service, which the commands and the dashboard use.

It turns requests into calls to the leader or reads of its state, and decides nothing itself.
Questions about the past go to the processes of `history`. Logs and output are read from Redis.
"""

import asyncio

from roost.config.job_environment import UPLOAD_SCHEME, check_upload_name
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.states import JobState
from roost.core.views import status as views
from roost.core.views.answers import StateReader
from roost.core.views.descriptions import describe
from roost.core.views.jobs import job_details, job_list
from roost.core.views.lookup import job_ids_of
from roost.core.views.shorten import shorten
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call, DrainNode, EndJob, Floor
from roost.metrics.gauges import Gauges, read_gauges
from roost.metrics.table import TableContents
from roost.rpc.server import Context
from roost.store.cluster_store import ClusterStore
from roost.store.log import Log
from roost.store.malformed_reports import count_set_aside
from roost.store.metric_totals import Totals
from roost.store.output.logs import delete_output, position_of, read_output
from roost.store.service_list import list_services
from roost.store.task_records import delete_task_records
from roost.system.clock import JUMP_MS, wall_ms
from roost.system.ids import new_id
from roost.v1 import control_plane_pb2 as v1
from roost.v1.control_plane_pb2_grpc import ControlPlaneServicer
from roost.v1.cost_pb2 import GetCostRequest, GetCostResponse
from roost.v1.logs_pb2 import ReadLogsRequest, ReadLogsResponse
from roost.v1.stacks_pb2 import GetStacksRequest, GetStacksResponse
from roost.v1.status_pb2 import Job, Service
from roost.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse
from roost_gcs.history.frames import FrameKind
from roost_gcs.history.pool import MAX_STATUS_BYTES, HistoryReaderPool
from roost_gcs.jobs.specs import job_spec
from roost_gcs.logs.replies import read_logs
from roost_gcs.logs.selection import select
from roost_gcs.refusals import abort_on_refusal
from roost_gcs.replica import GcsReplica
from roost_gcs.stacks.gather import gather_stacks
from roost_gcs.stream_limits import StreamLimiter
from roost_gcs.tasks.chains import why
from roost_gcs.tasks.listing import list_tasks
from roost_gcs.tasks.masking import masked
from roost_gcs.tasks.reading import RecordReader
from roost_gcs.throttled_read import ThrottledRead

_OUTPUT_POLL_MS = 100
_MAX_DEADLINE_S = 10**9


class ControlPlane(ControlPlaneServicer):
    """The `ControlPlane` servicer. control_plane.proto documents each of its methods."""

    def __init__(self, store: ClusterStore, replica: GcsReplica, token: str) -> None:
        self._store, self._replica, self._token = store, replica, token
        self._secrets = token, *store.redis.url.passwords
        self._stream_limiter, self._history_readers = StreamLimiter(), HistoryReaderPool()
        # Each of these has one process to itself, so every poll finds the log already folded.
        self._timeline_reader = HistoryReaderPool(at_once=1)
        self._cost_reader = HistoryReaderPool(at_once=1)
        self._status, self._gauges = ThrottledRead(_bounded_status), ThrottledRead(read_gauges)
        self._jobs = ThrottledRead(job_list)

    async def SubmitJob(
        self, request: v1.SubmitJobRequest, context: Context
    ) -> v1.SubmitJobResponse:
        async with abort_on_refusal(context):
            leader = self._replica.leader
            spec = await job_spec(request, leader.uploads, leader.read)
            answer = await leader.call(Call(start_job=spec))
        return v1.SubmitJobResponse(job=answer.job)

    async def WriteUpload(
        self, request: v1.WriteUploadRequest, context: Context
    ) -> v1.WriteUploadResponse:
        async with abort_on_refusal(context):
            check_upload_name(request.name)
            name = "" if request.more else request.name
            id = await self._replica.leader.uploads.write(
                request.upload_id, request.offset, request.data, name
            )
        return v1.WriteUploadResponse(upload_id=id, uri=name and UPLOAD_SCHEME + name)

    async def FindUpload(
        self, request: v1.FindUploadRequest, context: Context
    ) -> v1.FindUploadResponse:
        async with abort_on_refusal(context):
            check_upload_name(request.name)
            await self._replica.leader.uploads.find(request.name)
        return v1.FindUploadResponse(uri=UPLOAD_SCHEME + request.name)

    async def GetJob(self, request: v1.GetJobRequest, context: Context) -> v1.GetJobResponse:
        async with abort_on_refusal(context):
            details = await self._replica.leader.read(lambda r: job_details(r, request.job_id))
        return v1.GetJobResponse(details=details)

    async def ListJobs(self, request: v1.ListJobsRequest, context: Context) -> v1.ListJobsResponse:
        async with abort_on_refusal(context):
            return await self._jobs.ask(self._replica.leader.read)

    async def DeleteJob(
        self, request: v1.DeleteJobRequest, context: Context
    ) -> v1.DeleteJobResponse:
        async with abort_on_refusal(context):
            await self._replica.leader.call(Call(delete_job=request.job_id))
            await delete_output(self._store, request.job_id)
            ids = await self._replica.leader.read(
                lambda reader: job_ids_of(reader.state, reader.state.jobs[request.job_id])
            )
            for id in ids:
                await delete_task_records(self._store, id)
        return v1.DeleteJobResponse()

    async def CancelJob(
        self, request: v1.CancelJobRequest, context: Context
    ) -> v1.CancelJobResponse:
        async with abort_on_refusal(context):
            job = await self._find_job(request.job_id)
            answer = await self._replica.leader.call(
                Call(end_job=EndJob(id=job.id, cancelled=True))
            )
        return v1.CancelJobResponse(job=answer.job)

    async def ReadJobOutput(  # type: ignore[override]
        self, request: v1.ReadJobOutputRequest, context: Context
    ) -> None:
        async with abort_on_refusal(context):
            job, cursor = await self._find_job(request.job_id), request.after_cursor
            position_of(cursor)
            if not job.command:
                message = f"job {job.id} is a driver, which has no command: call ReadLogs"
                raise Refused(RefusalCode.FAILED_PRECONDITION, message)
            announced_tries = 0
            with self._stream_limiter.open(context) as send:
                while True:
                    # The job is read first: all of its output is stored before it is seen to end.
                    may_write_more = request.follow and job.state in (
                        JobState.PENDING,
                        JobState.RUNNING,
                    )
                    block_ms = _OUTPUT_POLL_MS if may_write_more else 0
                    chunks = await read_output(self._store, job.id, cursor, block_ms)
                    for cursor, data, stderr in chunks:
                        reply = v1.ReadJobOutputResponse(data=data, stderr=stderr, cursor=cursor)
                        await send(reply)
                    if not chunks and not may_write_more:
                        break
                    if not chunks and job.state == JobState.PENDING and job.tries > announced_tries:
                        announced_tries = job.tries
                        await send(v1.ReadJobOutputResponse(cursor=cursor, requeued_job=job))
                    job = await self._find_job(job.id)
                await send(v1.ReadJobOutputResponse(cursor=cursor, job=job))

    async def ReadLogs(self, request: ReadLogsRequest, context: Context) -> ReadLogsResponse:
        async with abort_on_refusal(context):
            selection = await select(self._store, self._replica.leader, request)
            secrets = self._secrets if request.hide_secrets else ()
            return await read_logs(self._store, selection, request, secrets)

    async def CreateGroup(
        self, request: v1.CreateGroupRequest, context: Context
    ) -> v1.CreateGroupResponse:
        async with abort_on_refusal(context):
            spec = types.GroupSpec(
                id=request.group_id or new_id(),
                job_id=request.job_id,
                name=request.name,
                namespace=request.namespace,
                bundles=[
                    _parse_shape(b, f"bundle {index}: ") for index, b in enumerate(request.bundles)
                ],
                strategy=request.strategy or Strategy.PACK,
                priority=request.priority,
                preemptible=request.preemptible,
            )
            answer = await self._replica.leader.call(
                Call(create_group=spec, job_try=request.job_try)
            )
        return v1.CreateGroupResponse(group=answer.group)

    async def RemoveGroup(
        self, request: v1.RemoveGroupRequest, context: Context
    ) -> v1.RemoveGroupResponse:
        async with abort_on_refusal(context):
            leader = self._replica.leader
            id = await leader.read(lambda reader: reader.find_group(request.group_id).id)
            answer = await leader.call(Call(remove_group=id))
        return v1.RemoveGroupResponse(group=answer.group)

    async def RequestResources(
        self, request: v1.RequestResourcesRequest, context: Context
    ) -> v1.RequestResourcesResponse:
        async with abort_on_refusal(context):
            shapes = [
                types.ShapeCount(shape=_parse_shape(each.shape), count=each.count or 1)
                for each in request.shapes
            ]
            floor = Floor(job_id=request.job_id, shapes=shapes)
            await self._replica.leader.call(Call(request_resources=floor, job_try=request.job_try))
        return v1.RequestResourcesResponse()

    async def DrainNode(
        self, request: v1.DrainNodeRequest, context: Context
    ) -> v1.DrainNodeResponse:
        async with abort_on_refusal(context):
            if not 0 <= request.deadline_s <= _MAX_DEADLINE_S:
                raise InvalidInput(f"a deadline is from 0 to {_MAX_DEADLINE_S:,} seconds")
            leader = self._replica.leader
            drain = DrainNode(id=await leader.read(lambda r: r.find_node(request.node_id).id))
            if request.HasField("deadline_s"):
                drain.deadline_in_ms = round(request.deadline_s * 1000)
            answer = await leader.call(Call(drain_node=drain))
        return v1.DrainNodeResponse(node=answer.status.nodes[0])

    async def GetStatus(
        self, request: v1.GetStatusRequest, context: Context
    ) -> v1.GetStatusResponse:
        async with abort_on_refusal(context):
            if request.HasField("at"):
                reply = await self._history_readers.ask(FrameKind.STATUS, request)
                return masked(v1.GetStatusResponse.FromString(reply), self._secrets)
            status = v1.GetStatusResponse()
            status.CopyFrom(await self._status.ask(self._replica.leader.read))
            status.services.extend(await list_services(self._store, self._replica.address))
            status.malformed_reports = await count_set_aside(self._store)
            if first := await Log(self._store).first():
                status.kept_since_ms = first.time_ms
        return masked(status, self._secrets)

    async def Why(self, request: v1.WhyRequest, context: Context) -> v1.WhyResponse:
        async with abort_on_refusal(context):
            if request.HasField("at"):
                reply = await self._history_readers.ask(FrameKind.WHY, request)
                answer = v1.WhyResponse.FromString(reply)
            else:
                answer = await why(RecordReader(self._store, self._replica.leader), request.id)
        return masked(answer, self._secrets)

    async def ListTasks(self, request: ListTasksRequest, context: Context) -> ListTasksResponse:
        async with abort_on_refusal(context):
            found = await list_tasks(RecordReader(self._store, self._replica.leader), request)
        return masked(found, self._secrets)

    async def GetStacks(self, request: GetStacksRequest, context: Context) -> GetStacksResponse:
        async with abort_on_refusal(context):
            return await gather_stacks(self._store, self._replica.leader, self._token, request.id)

    async def WatchEvents(  # type: ignore[override]
        self, request: v1.WatchEventsRequest, context: Context
    ) -> None:
        async with abort_on_refusal(context):
            stored_log, after = Log(self._store), request.after_sequence
            last = await self._replica.leader.read(lambda reader: reader.state.sequence)
            if after > last:
                message = f"after_sequence is {after}, but the log ends at {last}"
                raise Refused(RefusalCode.OUT_OF_RANGE, message)
            if not after and (first := await stored_log.first()):
                after = first.sequence - 1
            with self._stream_limiter.open(context) as send:
                # Each watcher reads the log at its own pace, so a slow one delays nothing.
                async for batches in stored_log.follow(after):
                    for batch in batches:
                        reply = v1.WatchEventsResponse(
                            sequence=batch.sequence,
                            time_ms=batch.time_ms,
                            events=map(describe, batch.events),
                        )
                        await send(reply)

    async def GetHistory(
        self, request: v1.GetHistoryRequest, context: Context
    ) -> v1.GetHistoryResponse:
        async with abort_on_refusal(context):
            reply = await self._history_readers.ask(FrameKind.HISTORY, request)
        return masked(v1.GetHistoryResponse.FromString(reply), self._secrets)

    async def GetTimeline(
        self, request: v1.GetTimelineRequest, context: Context
    ) -> v1.GetTimelineResponse:
        async with abort_on_refusal(context):
            reply = await self._timeline_reader.ask(FrameKind.TIMELINE, request)
        return v1.GetTimelineResponse.FromString(reply)

    async def GetCost(self, request: GetCostRequest, context: Context) -> GetCostResponse:
        async with abort_on_refusal(context):
            reply = await self._cost_reader.ask(FrameKind.COST, request)
        return GetCostResponse.FromString(reply)

    async def GetMetrics(
        self, request: v1.GetMetricsRequest, context: Context
    ) -> v1.GetMetricsResponse:
        async with abort_on_refusal(context):
            leader = self._replica.leader
            gauges, totals = await self._gauges.ask(leader.read), await leader.counters.totals()
            services = await list_services(self._store, self._replica.address)
            of_programs = await leader.program_metrics.totals()
        return v1.GetMetricsResponse(
            text=await asyncio.to_thread(_metrics_text, gauges, totals, services, of_programs)
        )

    async def ExportLog(  # type: ignore[override]
        self, request: v1.ExportLogRequest, context: Context
    ) -> None:
        async with abort_on_refusal(context):
            with self._stream_limiter.open(context) as send:
                await self._history_readers.stream(
                    FrameKind.EXPORT,
                    request,
                    lambda reply: send(v1.ExportLogResponse.FromString(reply)),
                )

    async def _find_job(self, query: str) -> Job:
        return await self._replica.leader.read(lambda r: views.job(r.find_job(query), r.now_ms))


def _bounded_status(reader: StateReader) -> v1.GetStatusResponse:
    """Return the present status, dated now and cut down to fit in a message."""
    status = reader.status()
    # The view dates itself as the last batch did, and the wall clock may have been set since.
    date_ms = max(wall_ms(), reader.state.date_ms)
    if not 0 <= date_ms - status.time_ms < JUMP_MS:
        status.time_ms = date_ms
    shorten(status, MAX_STATUS_BYTES)
    return status


def _metrics_text(
    gauges: Gauges, totals: Totals, services: list[Service], of_programs: TableContents
) -> str:
    # This is imported here, as it is slow to import and many clusters are never scraped.
    from roost.metrics.exposition import MetricsCollector

    return MetricsCollector(gauges, totals, services, of_programs=of_programs).text()


def _parse_shape(shape: v1.Shape, error_prefix: str = "") -> types.Shape:
    try:
        return Shape.parse(shape.resources, shape.label_selector).to_proto()
    except InvalidInput as error:
        raise InvalidInput(f"{error_prefix}{error}") from None
