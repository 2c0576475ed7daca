"""Implements the internal `Gcs` gRPC service, on which each raylet streams its calls to the leader.

Calls go to the leader in order, and answers come back in batches as they become ready.
"""

import asyncio
from collections.abc import AsyncIterator

import grpc

from roost.core.model.errors import RefusalCode
from roost.internal import calls_pb2 as calls
from roost.internal.calls_pb2 import Answer, AnswerBatch, CallBatch, Refusal
from roost.internal.calls_pb2_grpc import GcsServicer
from roost.rpc.leader_client import MAX_OPEN_CALLS
from roost.rpc.message_limits import BATCH_BYTES, in_batches, size_problem
from roost.rpc.server import Context
from roost.store.cluster_store import ClusterStore
from roost.system.concurrency import first_to_end
from roost_gcs.leader import NOT_LEADING, Leader
from roost_gcs.refusals import abort_on_refusal
from roost_gcs.replica import GcsReplica
from roost_gcs.waiting_calls import Caller


class CallStreams(GcsServicer):
    """The `Gcs` servicer. A stream is refused, or ended, when this replica does not lead."""

    def __init__(self, store: ClusterStore, replica: GcsReplica) -> None:
        self._store, self._replica = store, replica

    async def Calls(  # type: ignore[override]
        self, request_iterator: AsyncIterator[CallBatch], context: Context
    ) -> None:
        async with abort_on_refusal(context):
            leader = self._replica.leader
        stream = _CallStream(leader, context)
        try:
            await first_to_end(
                stream.receive(request_iterator), stream.send(), asyncio.shield(leader.ended)
            )
        finally:
            leader.forget(stream.caller)
        if leader.ended.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, NOT_LEADING)

    async def FailJob(self, request: calls.EndJob, context: Context) -> Answer:
        async with abort_on_refusal(context):
            return await self._replica.leader.call(calls.Call(end_job=request))

    async def Discover(
        self, request: calls.DiscoverRequest, context: Context
    ) -> calls.DiscoverResponse:
        url = self._store.redis.url.portable()
        return calls.DiscoverResponse(redis_url=url, cluster_id=self._store.cluster_id)


def refusal_if_too_large(answer: Answer) -> Answer:
    """Return the answer, or a refusal in its place if it is too large to send.

    Such an answer would break the stream, and again each time that its call was repeated.
    """
    if problem := size_problem("answer", answer):
        refusal = Refusal(code=RefusalCode.RESOURCE_EXHAUSTED, message=problem)
        return Answer(number=answer.number, refusal=refusal)
    return answer


def _batches(answers: list[Answer]) -> list[AnswerBatch]:
    # Measuring a message serialises it, so answers are measured singly only if the whole is too
    # large.
    if (whole := AnswerBatch(answers=answers)).ByteSize() <= BATCH_BYTES:
        return [whole] if answers else []
    return [AnswerBatch(answers=batch) for batch in in_batches(map(refusal_if_too_large, answers))]


class _CallStream:
    """One raylet's open stream, with the answers that have yet to be sent on it."""

    def __init__(self, leader: Leader, context: Context) -> None:
        self._leader, self._context = leader, context
        self.caller = Caller(self._queue_answer)
        self._unsent: list[Answer] = []
        self._unanswered = 0
        self._has_unsent, self._sent = asyncio.Event(), asyncio.Event()

    async def receive(self, batches: AsyncIterator[CallBatch]) -> None:
        """Pass calls to the leader. Return once the last has come and all have been answered."""
        async for batch in batches:
            self._unanswered += len(batch.calls)
            await self._leader.submit(self.caller, batch.calls)
            # A caller that does not read its answers is not read from.
            while len(self._unsent) > MAX_OPEN_CALLS:
                await self._wait_for_send()
        while self._unanswered:
            await self._wait_for_send()

    async def send(self) -> None:
        """Write answers as they are queued, after an empty batch that shows that this GCS leads.

        Nothing else may write to the stream, as concurrent writes would break it.
        """
        await self._context.write(AnswerBatch())
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            answers, self._unsent = self._unsent, []
            for batch in _batches(answers):
                await self._context.write(batch)
            self._unanswered -= len(answers)
            self._sent.set()

    def _queue_answer(self, answer: Answer) -> None:
        self._unsent.append(answer)
        self._has_unsent.set()

    async def _wait_for_send(self) -> None:
        self._sent.clear()
        await self._sent.wait()
