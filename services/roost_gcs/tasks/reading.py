"""Fetches task records from Redis for one question, and shows them as the public API does.

Homes store their records each second. So that an answer covers all that happened before its
question, the reader first has them store what they have.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice

import grpc

from roost.core.state.cluster import State
from roost.core.state.failures import FailureCode, failure_code
from roost.core.state.submitted_jobs import whole_job
from roost.core.views.failures import error_line, traceback_of
from roost.internal.causes_pb2 import Cause
from roost.internal.raylet_pb2 import StoreTaskRecordsRequest
from roost.internal.raylet_pb2_grpc import RayletStub
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.task_records import StoredLevels, read_levels, read_list, recorded_jobs
from roost.system.clock import wall_ms
from roost.task_records.rows import (
    TASK_ID_CHARACTERS,
    EndedRows,
    RecordedState,
    TaskLevels,
    TaskRow,
    unpack_levels,
    unpack_rows,
)
from roost.v1.tasks_pb2 import Task
from roost_gcs.leader import Leader

MAX_JOBS_READ = 1000
# The records of further homes may be a second old.
_MAX_HOMES_ASKED = 16
_HOME_TIMEOUT_S = 3.0


@dataclass
class RecordedJob:
    """The levels that one job's homes have stored."""

    id: str
    # The job under which users see it: the submitted one, for a driver that a command started.
    whole_id: str
    was_cut: bool
    levels: list[TaskLevels]
    # The nodes among those homes that have died.
    dead_node_ids: set[str] = field(default_factory=set)

    def unfinished(self) -> Iterable[TaskRow]:
        """Yield the rows that were unfinished when stored. Those of a dead home count as failed."""
        for levels in self.levels:
            for row in levels.unfinished:
                if levels.node_id in self.dead_node_ids:
                    row.state, row.cause = RecordedState.FAILED, FailureCode.RECORD_LOST
                    row.error = f"its outcome is unknown, as its home, node {levels.node_id}, died"
                    row.changed_s, row.waits_for = 0.0, ""
                yield row


class RecordReader:
    """Reads records for one question. It asks each home, and fetches each list, only once."""

    def __init__(self, store: ClusterStore, leader: Leader) -> None:
        self._store, self.leader = store, leader
        # True if there were more jobs or counts than one question may read.
        self.has_left_out = False
        self._asked: set[str] = set()
        self._jobs: dict[tuple[str, ...], list[RecordedJob]] = {}
        self._lists: dict[tuple[str, str], list[bytes]] = {}

    async def jobs(self, job_ids: tuple[str, ...] = ()) -> list[RecordedJob]:
        """Return the levels of these jobs, or else of all, with the last to be written first."""
        if job_ids not in self._jobs:
            homes = set(await self.leader.read(lambda reader: _homes(reader.state, job_ids)))
            await asyncio.gather(*map(_ask_to_store, homes - self._asked))
            self._asked |= homes
            ids = job_ids or await recorded_jobs(self._store, MAX_JOBS_READ + 1)
            stored = await read_levels(self._store, ids[:MAX_JOBS_READ])
            self.has_left_out |= len(stored) < len(ids)
            jobs = self._jobs[job_ids] = await asyncio.to_thread(_unpacked, stored)
            await self.leader.read(lambda reader: _complete(reader.state, jobs))
        return self._jobs[job_ids]

    async def rows(
        self, job_id: str, name: str, containing: str = "", newest_first: bool = True
    ) -> AsyncIterator[list[TaskRow]]:
        """Yield one of a job's lists, a batch at a time, so that the leader's loop can go on.

        It leaves out the batches that lack the text `containing`.
        """
        if (job_id, name) not in self._lists:
            self._lists[job_id, name] = await read_list(self._store, job_id, name)
        batches = self._lists[job_id, name]
        for packed in reversed(batches) if newest_first else batches:
            if rows := unpack_rows(packed, containing):
                yield rows[::-1] if newest_first else rows
                await asyncio.sleep(0)

    async def find(
        self, object_id: str, job_ids: tuple[str, ...] = ()
    ) -> tuple[RecordedJob, TaskRow] | None:
        """Return the task that has this id or made this object. It looks first in some jobs."""
        id = object_id[:TASK_ID_CHARACTERS]
        for scope in dict.fromkeys((job_ids, ())):
            for job in await self.jobs(scope):
                if row := await self._last_row(job, id):
                    return job, row
        return None

    async def _last_row(self, job: RecordedJob, id: str) -> TaskRow | None:
        """Return a task's last row. It has several if it ran again to make a lost result."""
        if row := next((row for row in job.unfinished() if row.id == id), None):
            return row
        found = [
            row
            for name in EndedRows._fields
            async for rows in self.rows(job.id, name, containing=id)
            for row in rows
            if row.id == id
        ]
        return max(found, key=lambda row: row.changed_s, default=None)


def show_task(job: RecordedJob, row: TaskRow) -> Task:
    """Return a row as the public API shows it."""
    task = Task(
        id=row.id,
        name=row.name,
        kind=row.kind,
        state=row.state,
        job_id=job.whole_id,
        actor_id=row.actor_id,
        parent_id=row.parent_id,
        node_id=row.node_id,
        pid=row.pid,
        attempts=row.attempts,
        submitted_s=row.submitted_s or None,
        duration_s=row.duration_s,
        cause=row.cause,
        error=row.error,
        traceback=row.traceback,
        caused_by=row.failed_ids[0] if row.failed_ids else "",
        driver_id=job.id,
        waits_for=row.waits_for,
    )
    if row.state is RecordedState.RUNNING and row.changed_s:
        task.started_s, task.duration_s = row.changed_s, max(wall_ms() / 1000 - row.changed_s, 0)
    elif row.changed_s:
        task.ended_s = row.changed_s
        if row.duration_s is not None:
            task.started_s = row.changed_s - row.duration_s
    if row.loss and row.state is RecordedState.FAILED:
        loss = Cause.FromString(row.loss)
        if (code := failure_code(loss)) is not FailureCode.OTHER or not task.cause:
            task.cause = code
        task.pid, task.error = task.pid or loss.pid, task.error or error_line(loss)
        task.traceback = task.traceback or traceback_of(loss)
    return task


def _homes(state: State, job_ids: Sequence[str]) -> list[str]:
    """Return the addresses of the nodes that may have tasks of these jobs, or of any."""
    live = state.nodes.live
    if job_ids:
        jobs = [job for id in job_ids if (job := state.jobs.get(id))]
        ids = chain((job.home_id for job in jobs), *(job.used_node_ids for job in jobs))
    else:
        ids = chain((id for id, node in live.items() if node.drivers or node.info.head), live)
    homes = dict.fromkeys(filter(live.__contains__, ids))
    return [live[id].info.address for id in islice(homes, _MAX_HOMES_ASKED)]


async def _ask_to_store(address: str) -> None:
    """Have a home store its records now. If it does not answer, those that it has stored do."""
    with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
        async with open_aio_channel(address) as channel, asyncio.timeout(_HOME_TIMEOUT_S):
            request = StoreTaskRecordsRequest()
            await RayletStub(channel).StoreTaskRecords(request, metadata=_metadata())


@cache
def _metadata() -> tuple[tuple[str, str]]:
    return token_metadata(StateDir.current().require(TOKEN))


def _unpacked(stored: Iterable[StoredLevels]) -> list[RecordedJob]:
    return [
        RecordedJob(each.job_id, each.job_id, each.was_cut, list(map(unpack_levels, each.packed)))
        for each in stored
    ]


def _complete(state: State, jobs: Iterable[RecordedJob]) -> None:
    """Add to each job what only the state knows."""
    for job in jobs:
        if known := state.jobs.get(job.id):
            job.whole_id = whole_job(state, known).id
        job.dead_node_ids = {e.node_id for e in job.levels if e.node_id not in state.nodes.live}
