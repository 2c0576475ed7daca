"""The internal `Gcs` service: each raylet's batched stream of calls."""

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
from roost.store.streams import ClusterStore
from roost.system.service import first_to_end
from roost_gcs.leader import NOT_LEADING, Leader
from roost_gcs.refusals import abort_on_refusal
from roost_gcs.replica import GcsReplica
from roost_gcs.waiting_calls import Caller


class CallStreams(GcsServicer):
    def __init__(self, store: ClusterStore, replica: GcsReplica) -> None:
        self._store, self._replica = store, replica

    async def Calls(  # type: ignore[override]
        self, request_iterator: AsyncIterator[CallBatch], context: Context
    ) -> None:
        async with abort_on_refusal(context):
            leader = self._replica.leader
        stream = _Stream(leader, context)
        try:
            await first_to_end(
                stream.receive(request_iterator), stream.send(), asyncio.shield(leader.ended)
            )
        finally:
            leader.forget(stream.caller)
        if leader.ended.done():
            await context.abort(grpc.StatusCode.UNAVAILABLE, NOT_LEADING)

    async def Discover(
        self, request: calls.DiscoverRequest, context: Context
    ) -> calls.DiscoverResponse:
        url = self._store.redis.url.portable()
        return calls.DiscoverResponse(redis_url=url, cluster_id=self._store.cluster_id)


def refusal_if_too_large(answer: Answer) -> Answer:
    """One that is too large would break the stream, and again each time its call was repeated."""
    if problem := size_problem("answer", answer):
        refusal = Refusal(code=RefusalCode.RESOURCE_EXHAUSTED, message=problem)
        return Answer(number=answer.number, refusal=refusal)
    return answer


def _batches(answers: list[Answer]) -> list[AnswerBatch]:
    # To measure a message is to serialise it, so most are measured only together.
    if (whole := AnswerBatch(answers=answers)).ByteSize() <= BATCH_BYTES:
        return [whole] if answers else []
    return [AnswerBatch(answers=batch) for batch in in_batches(map(refusal_if_too_large, answers))]


class _Stream:
    def __init__(self, leader: Leader, context: Context) -> None:
        self._leader, self._context = leader, context
        self.caller = Caller(self._queue)
        self._unsent: list[Answer] = []
        self._unanswered = 0
        self._more, self._sent = asyncio.Event(), asyncio.Event()

    async def receive(self, batches: AsyncIterator[CallBatch]) -> None:
        """Returns once the caller has sent its last call and had its last answer."""
        async for batch in batches:
            self._unanswered += len(batch.calls)
            await self._leader.submit(self.caller, batch.calls)
            # A caller that does not read its answers is not read from.
            while len(self._unsent) > MAX_OPEN_CALLS:
                await self._next_send()
        while self._unanswered:
            await self._next_send()

    async def send(self) -> None:
        """The one writer: concurrent writes would kill the stream."""
        await self._context.write(AnswerBatch())
        while await self._more.wait():
            self._more.clear()
            answers, self._unsent = self._unsent, []
            for batch in _batches(answers):
                await self._context.write(batch)
            self._unanswered -= len(answers)
            self._sent.set()

    def _queue(self, answer: Answer) -> None:
        self._unsent.append(answer)
        self._more.set()

    async def _next_send(self) -> None:
        self._sent.clear()
        await self._sent.wait()
