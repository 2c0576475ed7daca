"""Carries the state API's questions to the GCS.

A driver or worker asks through its home, as a worker must not load gRPC. Any other process, or one
that names another cluster, calls it by gRPC and starts no job.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from roost import protocol as p
from roost.core.model.errors import RefusalCode
from roost.core.model.escapes import escaped
from roost.exceptions import RaySystemError
from roost.internal.calls_pb2 import Answer, AnswerBatch, Call, CallBatch
from roost.sdk.client.runtime import process
from roost.system.errors import ClusterError
from roost.util.state.exception import RayStateApiException, ServerUnavailable

M = TypeVar("M", bound=Message)

_RETRY_PAUSE_S = 0.1


class UnknownSubject(RayStateApiException):
    """The subject of a question does not exist."""


class ClusterReader:
    """Asks the cluster at an address, or else the one that this process is connected to."""

    def __init__(self, address: str | None, timeout_s: float) -> None:
        self._address, self._timeout_s = address, timeout_s
        session = process.session if process.session and not process.session.is_inherited else None
        is_own = session and address in (None, "", "auto", p.address_of(session.home))
        self._session = session if is_own else None

    def ask(self, method: str, request: Message, reply: type[M]) -> M:
        """Call a method of `ControlPlane`."""
        data = request.SerializeToString()
        return reply.FromString(self._retried(f"/roost.v1.ControlPlane/{method}", data))

    def call(self, call: Call) -> Answer:
        """Make a call of the GCS's own, for the lists that the status cuts short."""
        data = self._retried(
            "/roost.internal.Gcs/Calls", CallBatch(calls=[call]).SerializeToString()
        )
        (answer,) = AnswerBatch.FromString(data).answers
        if answer.HasField("refusal"):
            raise RayStateApiException(escaped(answer.refusal.message))
        return answer

    def _retried(self, path: str, request: bytes) -> bytes:
        """Return the replies to a call, joined. Try again while the GCS changes its leader."""
        deadline_s = time.monotonic() + self._timeout_s
        while True:
            question = p.RelayCall(path, request, max(deadline_s - time.monotonic(), 1.0))
            try:
                reply = self._session.ask(question, None) if self._session else self._call(question)
            except (ClusterError, RaySystemError) as error:
                raise ServerUnavailable(str(error)) from None
            if not reply.code:
                return reply.data
            if reply.code != RefusalCode.UNAVAILABLE:
                kind = (
                    UnknownSubject if reply.code == RefusalCode.NOT_FOUND else RayStateApiException
                )
                raise kind(escaped(reply.detail))
            if time.monotonic() >= deadline_s:
                raise ServerUnavailable(escaped(reply.detail))
            time.sleep(_RETRY_PAUSE_S)

    def _call(self, question: p.RelayCall) -> p.RelayedReply:
        import grpc

        from roost.rpc.call_errors import lacks_leader, to_cluster_error
        from roost.rpc.channels import token_metadata
        from roost.rpc.introduction import credentials_for

        address, token = self._find()
        with credentials_for(address, token).open(address) as channel:
            call: Callable[..., Any] = channel.stream_stream(question.path)
            options = {"metadata": token_metadata(token), "timeout": question.timeout_s}
            try:
                return p.RelayedReply(b"".join(call(iter([question.request]), **options)))
            except grpc.RpcError as error:
                if lacks_leader(error) or error.code().name in (
                    RefusalCode.NOT_FOUND,
                    RefusalCode.INVALID_ARGUMENT,
                ):
                    return p.RelayedReply(b"", error.code().name, error.details() or "")
                raise to_cluster_error(error, address) from None

    def _find(self) -> tuple[str, str]:
        """Return the address and the token of the cluster that `init` would join."""
        from roost.sdk.driver.attach import named_address
        from roost.sdk.driver.discovery import join

        found = join(named_address(self._address) or "auto", lambda *pair: pair)
        if found is None:
            raise ServerUnavailable("no cluster was found")
        return found[0], found[1]
