"""Keeps a raylet's connection to the GCS leader, which it finds through Redis, across failovers.

The raylet sends its own calls through a `LeaderClient`, and also uses it to relay its clients'
calls, so that they need only the raylet's address.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import grpc
import structlog

from roost.core.model.errors import RefusalCode, Refused
from roost.internal import calls_pb2, calls_pb2_grpc
from roost.internal.calls_pb2 import Answer, Call, CallBatch
from roost.rpc.call_errors import NO_LEADER_METADATA, tls_mismatch, to_cluster_error
from roost.rpc.channels import open_aio_channel, token_metadata
from roost.rpc.message_limits import in_batches, size_problem
from roost.rpc.server import Context
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import leader_address
from roost.store.outages import NoLeader, Outage, gcs_down, memory_full, store_away
from roost.system.concurrency import backoff_delays, first_to_end
from roost.system.errors import ClusterError, Unavailable
from roost.v1 import control_plane_pb2

CONTROL_PLANE = control_plane_pb2.DESCRIPTOR.services_by_name["ControlPlane"].full_name
GCS = calls_pb2.DESCRIPTOR.services_by_name["Gcs"].full_name

# A raylet keeps one call open for each actor that it owns or calls, so this also limits those.
MAX_OPEN_CALLS = 200_000
# How long a relayed call waits for a leader.
RELAY_TIMEOUT_S = 10.0
CHECK_LEADER_S = 0.25
_LONGEST_RETRY_S = 0.1
# Callers hear of a failure of Redis once it has lasted this long. A restart is usually over by
# then.
_REDIS_TIMEOUT_S = 2.0
# The connection to a leader is closed once its key has been gone this long, even with no successor.
_FROZEN_LEADER_TIMEOUT_S = 3.0
_RELAY_POLL_S = 0.1
_LOST_LEADER = "the GCS leader has gone away"
# gRPC gives any of these when a connection breaks, by what the call was doing at that moment.
_LOST_LEADER_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.CANCELLED,
)

log = structlog.get_logger()


class LeaderClient:
    """A client of whichever GCS replica leads. It works only while `run` is running.

    Calls are sent in order on one stream, and are sent again to each new leader until answered.
    """

    def __init__(self, store: ClusterStore, token: str) -> None:
        self._store = store
        self._metadata = token_metadata(token)
        self._numbers = itertools.count(1)
        self._open_calls: dict[int, tuple[Call, asyncio.Future[Answer]]] = {}
        self._unsent: list[Call] = []
        self._has_unsent = asyncio.Event()
        self._channel: grpc.aio.Channel | None = None
        self._connected = asyncio.Event()
        # Why there is no leader to talk to, while there is none.
        self._outage: Outage = gcs_down()
        self._relayed_calls: set[Any] = set()
        self._redis_failed_since_s: float | None = None
        self._leaderless_since_s: float | None = None
        self._ever_connected = False
        self._leader_seen_s = time.monotonic()

    @property
    def outage(self) -> Outage:
        """Why the GCS does not answer, for a caller that has found that it does not."""
        if self._channel and self._redis_failed_since_s is None:
            # A leader stops reading calls once it has taken on all that a full Redis allows.
            if self._store.was_full:
                return memory_full(f"Redis at {self._store.redis.address}")
            return gcs_down()
        return self._outage

    @property
    def redis_trouble(self) -> str:
        """A message if Redis has been away, full or short of data for some time, or else ""."""
        since_s = self._redis_failed_since_s
        lasts = since_s is not None and time.monotonic() - since_s >= _REDIS_TIMEOUT_S
        return str(self._outage) if lasts else ""

    @property
    def _leaderless_for_s(self) -> float:
        """How long Redis has been answering without naming a leader."""
        return (
            0.0 if self._leaderless_since_s is None else time.monotonic() - self._leaderless_since_s
        )

    def call(self, call: Call) -> asyncio.Future[Answer]:
        """Queue a call, and return a future of its answer.

        The future raises `Refused` if the call is refused. Cancelling it stops the call from being
        sent again.
        """
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if len(self._open_calls) >= MAX_OPEN_CALLS:
            message = f"this node already waits on {MAX_OPEN_CALLS:,} calls to the GCS"
            future.set_exception(Refused(RefusalCode.RESOURCE_EXHAUSTED, message))
            return future
        # A call that is too large would break the stream, and again each time that it was resent.
        if problem := size_problem("request", call):
            future.set_exception(Refused(RefusalCode.RESOURCE_EXHAUSTED, problem))
            return future
        number = call.number = next(self._numbers)
        self._open_calls[number] = call, future
        future.add_done_callback(lambda _: self._open_calls.pop(number))
        if self._connected.is_set():
            self._unsent.append(call)
            self._has_unsent.set()
        return future

    def relay(self) -> grpc.GenericRpcHandler:
        """Return a gRPC handler that passes calls for the GCS on to the leader, byte for byte."""
        return _Relay(self)

    async def run(self) -> NoReturn:
        """Follow the leader until cancelled. Raises `ClusterError` if it refuses the token."""
        retry = backoff_delays(longest_s=_LONGEST_RETRY_S)
        while True:
            try:
                await self._connect_to(await self._find_leader())
                retry = backoff_delays(longest_s=_LONGEST_RETRY_S)
                if self._redis_failed_since_s is None:
                    self._outage = gcs_down()
            except Outage as outage:
                self._outage = outage
            await asyncio.sleep(next(retry))

    async def give_up_after(self, timeout_s: float) -> NoReturn:
        """Raise `ClusterError` once Redis has named no leader, or not answered, for this long."""
        while (left_s := self._leader_seen_s + timeout_s - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
        raise ClusterError(f"no word of a GCS leader for {timeout_s:,.0f} s: {self.outage}")

    async def forward(self, method: str, requests: Any, context: Context) -> AsyncIterator[bytes]:
        """Relay one call and yield its replies, first waiting a while if there is no leader."""
        deadline_s = time.monotonic() + RELAY_TIMEOUT_S - self._leaderless_for_s
        while not (self._channel or self.redis_trouble) and time.monotonic() < deadline_s:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RELAY_POLL_S):
                    await self._connected.wait()
        if self._channel is None or self.redis_trouble:
            await self._abort_relay(context, str(self.outage))
        replies: Any = self._channel.stream_stream(method)(requests, metadata=self._metadata)
        self._relayed_calls.add(replies)
        try:
            async for reply in replies:
                yield reply
        except grpc.aio.AioRpcError as error:
            if error.code() in _LOST_LEADER_CODES:
                await context.abort(grpc.StatusCode.UNAVAILABLE, _LOST_LEADER, NO_LEADER_METADATA)
            await context.abort(error.code(), error.details() or "")
        except asyncio.CancelledError:
            # Closing the channel to an old leader cancels its calls, but not this handler.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            await self._abort_relay(context, self.redis_trouble or _LOST_LEADER)
        finally:
            self._relayed_calls.discard(replies)
            replies.cancel()

    async def call_method(self, path: str, request: bytes, timeout_s: float) -> bytes:
        """Call a gRPC method of the leader with one request, and return its replies, joined.

        Raises `Refused`, as UNAVAILABLE if no leader answers in time.
        """
        try:
            async with asyncio.timeout(timeout_s):
                while self._channel is None:
                    await self._connected.wait()
                call: Any = self._channel.stream_stream(path)
                replies = call(iter([request]), metadata=self._metadata)
                return b"".join([reply async for reply in replies])
        except TimeoutError:
            raise Refused(RefusalCode.UNAVAILABLE, str(self.outage)) from None
        except grpc.aio.AioRpcError as error:
            if error.code() not in _LOST_LEADER_CODES:
                raise Refused(error.code().name, error.details() or "") from None
        except asyncio.CancelledError:
            # Closing the channel to an old leader cancels its calls, but not their callers.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise Refused(RefusalCode.UNAVAILABLE, _LOST_LEADER)

    async def _abort_relay(self, context: Context, message: str) -> NoReturn:
        """End a relayed call as unavailable, and mark it if only a leader is missing."""
        metadata = NO_LEADER_METADATA if isinstance(self.outage, NoLeader) else ()
        await context.abort(grpc.StatusCode.UNAVAILABLE, message, metadata)

    async def _find_leader(self) -> str:
        """Ask Redis for the leader's address, and record since when Redis or the leader is away."""
        asked_s = time.monotonic()
        finding = asyncio.ensure_future(leader_address(self._store))
        try:
            # The request to Redis is not cancelled, as a slow answer is as good as any.
            done, _ = await asyncio.wait([finding], timeout=_REDIS_TIMEOUT_S)
            if not done:
                silent = store_away(f"Redis at {self._store.redis.address} does not answer")
                self._note_redis_failure(silent, asked_s)
                # The leader is waiting for Redis too, so it cannot tell these callers why.
                for replies in self._relayed_calls:
                    replies.cancel()
            address = await finding
        except NoLeader:
            self._redis_failed_since_s = None
            if self._leaderless_since_s is None:
                self._leaderless_since_s = asked_s
            raise
        except Unavailable as error:
            self._note_redis_failure(
                error if isinstance(error, Outage) else store_away(str(error)), asked_s
            )
            raise self._outage from None
        finally:
            finding.cancel()
        self._redis_failed_since_s = self._leaderless_since_s = None
        self._leader_seen_s = time.monotonic()
        return address

    def _note_redis_failure(self, problem: Outage, since_s: float) -> None:
        self._outage, self._leaderless_since_s = problem, None
        if self._redis_failed_since_s is None:
            self._redis_failed_since_s = since_s

    async def _connect_to(self, address: str) -> None:
        """Exchange calls with one leader, and return when it is lost.

        Raises an `Outage` if it never accepted the stream.
        """
        async with open_aio_channel(address) as channel:
            stream = calls_pb2_grpc.GcsStub(channel).Calls(metadata=self._metadata)
            try:
                await first_to_end(self._exchange(channel, stream), self._until_replaced(address))
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise to_cluster_error(error, address) from None
                if mismatch := await asyncio.to_thread(tls_mismatch, error, address):
                    # Running work must outlive a new leader's bad certificate.
                    if self._ever_connected:
                        raise gcs_down(str(mismatch)) from None
                    raise mismatch from None
            finally:
                was_connected, self._channel = self._connected.is_set(), None
                self._connected.clear()
        if not was_connected:
            raise gcs_down()
        log.warning("lost the GCS leader", address=address)

    async def _exchange(self, channel: grpc.aio.Channel, stream: Any) -> None:
        # A leader opens with an empty batch; a GCS that does not lead refuses the stream.
        if await stream.read() is grpc.aio.EOF:
            return
        self._channel, self._ever_connected = channel, True
        self._unsent = [call for call, _ in self._open_calls.values()]
        self._connected.set()
        self._has_unsent.set()
        await first_to_end(self._send(stream), self._receive(stream))

    async def _send(self, stream: Any) -> None:
        # A write to a stream that has ended fails in several ways; the reader learns why.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.InternalError):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                calls, self._unsent = self._unsent, []
                for batch in in_batches(calls):
                    await stream.write(CallBatch(calls=batch))

    async def _receive(self, stream: Any) -> None:
        while (batch := await stream.read()) is not grpc.aio.EOF:
            for answer in batch.answers:
                _, future = self._open_calls.get(answer.number, (None, None))
                if future is None or future.done():
                    continue
                if answer.HasField("refusal"):
                    future.set_exception(Refused(answer.refusal.code, answer.refusal.message))
                else:
                    future.set_result(answer)

    async def _until_replaced(self, address: str) -> None:
        """Return once Redis names another leader, or has named none for some time.

        A frozen leader keeps its connections open, so only its key shows that it has gone.
        """
        while self._leaderless_for_s < _FROZEN_LEADER_TIMEOUT_S:
            await asyncio.sleep(CHECK_LEADER_S)
            with contextlib.suppress(ClusterError):
                if await self._find_leader() != address:
                    return


class _Relay(grpc.GenericRpcHandler):
    """The gRPC handler that forwards every method of the GCS's two services."""

    def __init__(self, client: LeaderClient) -> None:
        self._client = client

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if not method.startswith((f"/{CONTROL_PLANE}/", f"/{GCS}/")):
            return None

        # On the wire every kind of call is a stream each way, so one handler serves them all.
        async def forward(requests: Any, context: Context) -> AsyncIterator[bytes]:
            async for reply in self._client.forward(method, requests, context):
                yield reply

        return grpc.stream_stream_rpc_method_handler(forward)
