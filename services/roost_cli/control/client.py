"""The commands' way to a cluster: one address, and patience while its leader changes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Self, TypeVar

import grpc

from roost.core.model.errors import InvalidInput
from roost.internal import calls_pb2, calls_pb2_grpc, types_pb2
from roost.net.sockets import checked_address
from roost.rpc.channels import in_plain_words, open_channel, tls_mismatch, token_metadata
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.system.errors import ClusterError
from roost.v1 import control_plane_pb2 as api
from roost.v1 import control_plane_pb2_grpc
from roost.v1.history_pb2 import Time
from roost.v1.status_pb2 import Job, Node, Waiting

CALL_TIMEOUT_S = 20.0
# A question about the past may read the whole log.
PAST_TIMEOUT_S = 900.0
PATIENCE_S = 20.0
# For an address where nothing has ever answered: a restart of the head takes about this long.
FIRST_CONTACT_S = 2.0
_PAUSE_S = 0.1

Reply = TypeVar("Reply")


class ControlClient:
    def __init__(self, address: str, token: str, state_dir: StateDir | None = None) -> None:
        self.address, self._state_dir = checked_address(address), state_dir
        self._metadata = token_metadata(token)
        self._channel = open_channel(address, state_dir)
        self._api = control_plane_pb2_grpc.ControlPlaneStub(self._channel)
        self._reached = False

    @classmethod
    def find(cls) -> Self:
        """The cluster that the environment names, or else the home's."""
        state_dir = StateDir.current()
        if (address := state_dir.get(ADDRESS)) is None:
            raise ClusterError(
                f"no cluster is running under {state_dir.path}: start one with `roost up FILE`, "
                f"or set {ADDRESS.variable} to reach one elsewhere"
            )
        return cls(address, state_dir.require(TOKEN))

    @classmethod
    def of_state_dir(cls, state_dir: StateDir) -> Self:
        """The home's own cluster, whatever the environment says."""
        address, token = state_dir.stored(ADDRESS), state_dir.stored(TOKEN)
        if not address or not token:
            raise ClusterError("the cluster has stopped")
        return cls(address, token, state_dir)

    def close(self) -> None:
        self._channel.close()

    def status(self, at: Time | None = None) -> api.GetStatusResponse:
        timeout_s = PAST_TIMEOUT_S if at else CALL_TIMEOUT_S
        return self._call(self._api.GetStatus, api.GetStatusRequest(at=at), timeout_s)

    def status_at_once(self, timeout_s: float) -> api.GetStatusResponse:
        """One try, for a caller that asks again anyway."""
        return self._call(self._api.GetStatus, api.GetStatusRequest(), timeout_s, retry=False)

    def why(self, id: str = "", at: Time | None = None) -> list[Waiting]:
        timeout_s = PAST_TIMEOUT_S if at else CALL_TIMEOUT_S
        return list(self._call(self._api.Why, api.WhyRequest(id=id, at=at), timeout_s).waiting)

    def history(self, request: api.GetHistoryRequest) -> api.GetHistoryResponse:
        return self._call(self._api.GetHistory, request, PAST_TIMEOUT_S)

    def export(self, file: BinaryIO) -> None:
        """A change of leader starts the file again."""

        def download(request: api.ExportLogRequest, **options: Any) -> None:
            file.seek(0)
            file.truncate()
            for reply in self._api.ExportLog(request, **options):
                file.write(reply.data)

        self._call(download, api.ExportLogRequest(), PAST_TIMEOUT_S)

    def submit(self, request: api.SubmitJobRequest) -> Job:
        return self._call(self._api.SubmitJob, request).job

    def cancel(self, job_id: str) -> Job:
        return self._call(self._api.CancelJob, api.CancelJobRequest(job_id=job_id)).job

    def drain(self, request: api.DrainNodeRequest) -> Node:
        return self._call(self._api.DrainNode, request).node

    def apply(self, spec: types_pb2.ClusterSpec) -> None:
        def exchange(call: calls_pb2.Call, **options: Any) -> calls_pb2.Answer:
            batches = iter([calls_pb2.CallBatch(calls=[call])])
            stream = calls_pb2_grpc.GcsStub(self._channel).Calls(batches, **options)
            try:
                for batch in stream:
                    if batch.answers:
                        return batch.answers[0]
            finally:
                stream.cancel()
            raise ClusterError("the GCS closed the call without an answer")

        answer = self._call(exchange, calls_pb2.Call(number=1, apply_spec=spec))
        if answer.HasField("refusal"):
            raise InvalidInput(answer.refusal.message)

    def read_output(self, job_id: str, follow: bool) -> Iterator[api.ReadJobOutputResponse]:
        """Each chunk once, across changes of leader. The last message carries the job."""
        request = api.ReadJobOutputRequest(job_id=job_id, follow=follow)
        while True:
            try:
                for reply in self._api.ReadJobOutput(request, metadata=self._metadata):
                    self._reached = True
                    request.after_cursor = reply.cursor or request.after_cursor
                    yield reply
                return
            except grpc.RpcError as error:
                # ABORTED is for a stream that went unread, as behind a pager.
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ABORTED):
                    raise self._translated(error) from None
            # A silent job gives no sign that a stream works, so another call sets the bound.
            time.sleep(_PAUSE_S)
            self.status()

    def _call(
        self,
        method: Callable[..., Reply],
        request: object,
        timeout_s: float = CALL_TIMEOUT_S,
        retry: bool = True,
    ) -> Reply:
        started = time.monotonic()
        while True:
            try:
                reply = method(request, metadata=self._metadata, timeout=timeout_s)
            except grpc.RpcError as error:
                if mismatch := tls_mismatch(error, self.address, self._state_dir):
                    raise mismatch from None
                # A raylet that relays for an absent GCS was reached, and says so.
                self._reached |= "GCS" in (error.details() or "")
                patience_s = PATIENCE_S if self._reached else FIRST_CONTACT_S
                patient = retry and time.monotonic() - started < patience_s
                if error.code() != grpc.StatusCode.UNAVAILABLE or not patient:
                    raise self._translated(error) from None
                time.sleep(_PAUSE_S)
            else:
                self._reached = True
                return reply

    def _translated(self, error: grpc.RpcError) -> Exception:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(error.details())
        if error.code() == grpc.StatusCode.UNAVAILABLE and self._is_stopped():
            return ClusterError(
                f"no cluster answers at {self.address}, as its processes are gone: resume it with "
                "`roost up FILE`, or delete it with `roost down`"
            )
        return in_plain_words(error, self.address, self._state_dir)

    def _is_stopped(self) -> bool:
        from roost.local_cluster import process_records, stored

        state_dir = self._state_dir or StateDir.current()
        is_own = state_dir.stored(ADDRESS) == self.address
        return is_own and stored.exists(state_dir) and not process_records.running(state_dir)
