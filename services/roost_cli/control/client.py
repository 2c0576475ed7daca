"""The commands' gRPC client of the control plane.

It talks to one address, as a rule the head's, and tries again while the GCS changes leader. Its
errors are worded for the user.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Self, TypeVar

import grpc

from roost.core.model.errors import InvalidInput
from roost.internal import calls_pb2, calls_pb2_grpc, types_pb2
from roost.net.addresses import checked_address
from roost.rpc.call_errors import lacks_leader, tls_mismatch, to_cluster_error
from roost.rpc.channels import Credentials, token_metadata
from roost.rpc.grace_period import reconnect_grace_s
from roost.rpc.introduction import credentials_for
from roost.rpc.message_limits import BATCH_BYTES
from roost.rpc.tls import Tls
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.system.errors import ClusterError, Unavailable
from roost.v1 import control_plane_pb2 as api
from roost.v1 import control_plane_pb2_grpc
from roost.v1.cost_pb2 import GetCostRequest, GetCostResponse
from roost.v1.history_pb2 import Time
from roost.v1.logs_pb2 import ReadLogsRequest, ReadLogsResponse
from roost.v1.stacks_pb2 import GetStacksRequest, GetStacksResponse
from roost.v1.status_pb2 import Job, Node
from roost.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse

CALL_TIMEOUT_S = 20.0
# A question about the past may read the whole log.
PAST_TIMEOUT_S = 900.0
# How long a call is tried again while the cluster is unavailable.
RETRY_TIMEOUT_S = 20.0
# The same if nothing has answered at the address, and no supervisor here will start a head there.
FIRST_CONTACT_TIMEOUT_S = 2.0
# How often a command that waits for something asks the cluster again.
POLL_S = 0.1
_RETRY_PAUSE_S = 0.1
_RESUME_OR_DELETE = "resume it with `roost up FILE`, or delete it with `roost down`"

Reply = TypeVar("Reply")


class NotFound(ClusterError):
    """The subject of a call does not exist."""


def _credentials_for(address: str, token: str) -> Credentials:
    """Return a cluster's credentials. If it must be asked and is not there, try for a moment."""
    deadline_s = time.monotonic() + FIRST_CONTACT_TIMEOUT_S
    while True:
        try:
            return credentials_for(address, token)
        except Unavailable:
            if time.monotonic() >= deadline_s:
                raise
        time.sleep(_RETRY_PAUSE_S)


class ControlClient:
    """A connection to one cluster. With `state_dir`, the TLS settings are the ones stored there."""

    def __init__(self, address: str, token: str, state_dir: StateDir | None = None) -> None:
        self.address, self._state_dir = checked_address(address), state_dir
        self._metadata = token_metadata(token)
        if state_dir:
            credentials = Credentials.to_call_with(Tls.of_state_dir(state_dir))
        else:
            credentials = _credentials_for(address, token)
        self.has_tls = bool(credentials.roots)
        self._channel = credentials.open(address)
        self._api = control_plane_pb2_grpc.ControlPlaneStub(self._channel)
        # Whether anything has ever answered at this address.
        self._reached = False
        # Set within `following`: how long the cluster may be out of reach.
        self._grace_s: float | None = None

    @classmethod
    def find(cls) -> Self:
        """Connect to the cluster that the environment names, or else the state directory's."""
        state_dir = StateDir.current()
        if (address := state_dir.get(ADDRESS)) is None:
            from roost.local_cluster import stored_cluster

            if stored_cluster.exists(state_dir) and not state_dir.is_supervised():
                raise ClusterError(
                    f"no cluster is running under {state_dir.path}, as the one there is stopped: "
                    f"{_RESUME_OR_DELETE}"
                )
            raise ClusterError(
                f"no cluster is running under {state_dir.path}: start one with `roost up FILE`, "
                f"or set {ADDRESS.variable} to reach one elsewhere"
            )
        return cls(address, state_dir.require(TOKEN))

    @classmethod
    def of_state_dir(cls, state_dir: StateDir) -> Self:
        """Connect to the state directory's own cluster, whatever the environment says."""
        address, token = state_dir.stored(ADDRESS), state_dir.stored(TOKEN)
        if not address or not token:
            raise ClusterError("the cluster has stopped")
        return cls(address, token, state_dir)

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Within the block, outlast a lost connection for at least as long as a driver would."""
        self._grace_s = max(reconnect_grace_s(), RETRY_TIMEOUT_S)
        try:
            yield
        finally:
            self._grace_s = None

    def status(self, at: Time | None = None) -> api.GetStatusResponse:
        timeout_s = PAST_TIMEOUT_S if at else CALL_TIMEOUT_S
        return self._call(self._api.GetStatus, api.GetStatusRequest(at=at), timeout_s)

    def status_at_once(self, timeout_s: float) -> api.GetStatusResponse:
        """Return the status from a single try, for a caller that asks again anyway."""
        return self._call(self._api.GetStatus, api.GetStatusRequest(), timeout_s, retry=False)

    def why(self, id: str = "", at: Time | None = None) -> api.WhyResponse:
        timeout_s = PAST_TIMEOUT_S if at else CALL_TIMEOUT_S
        return self._call(self._api.Why, api.WhyRequest(id=id, at=at), timeout_s)

    def tasks(self, request: ListTasksRequest) -> ListTasksResponse:
        return self._call(self._api.ListTasks, request)

    def stacks(self, id: str) -> GetStacksResponse:
        return self._call(self._api.GetStacks, GetStacksRequest(id=id))

    def history(self, request: api.GetHistoryRequest) -> api.GetHistoryResponse:
        return self._call(self._api.GetHistory, request, PAST_TIMEOUT_S)

    def cost(self, request: GetCostRequest) -> GetCostResponse:
        return self._call(self._api.GetCost, request, PAST_TIMEOUT_S)

    def export(self, file: BinaryIO) -> None:
        """Write the kept log to the file. After a change of leader, it starts the file again."""

        def download(request: api.ExportLogRequest, **options: Any) -> None:
            file.seek(0)
            file.truncate()
            for reply in self._api.ExportLog(request, **options):
                file.write(reply.data)

        self._call(download, api.ExportLogRequest(), PAST_TIMEOUT_S)

    def submit(self, request: api.SubmitJobRequest) -> Job:
        return self._call(self._api.SubmitJob, request).job

    def upload(self, name: str, content: bytes | memoryview) -> str:
        """Store a job's zip file or wheel unless the cluster has its name, and return its URI."""
        with contextlib.suppress(NotFound):
            return self._call(self._api.FindUpload, api.FindUploadRequest(name=name)).uri
        reply = api.WriteUploadResponse()
        for offset in range(0, len(content), BATCH_BYTES):
            request = api.WriteUploadRequest(
                name=name,
                data=bytes(content[offset : offset + BATCH_BYTES]),
                more=offset + BATCH_BYTES < len(content),
                upload_id=reply.upload_id,
                offset=offset,
            )
            reply = self._call(self._api.WriteUpload, request)
        return reply.uri

    def job(self, id: str) -> Job | None:
        """Return the job with this id or submission id, if there is one."""
        with contextlib.suppress(NotFound):
            return self._call(self._api.GetJob, api.GetJobRequest(job_id=id)).details.job
        return None

    def cancel(self, job_id: str) -> Job:
        return self._call(self._api.CancelJob, api.CancelJobRequest(job_id=job_id)).job

    def drain(self, request: api.DrainNodeRequest) -> Node:
        return self._call(self._api.DrainNode, request).node

    def apply(self, spec: types_pb2.ClusterSpec) -> None:
        """Give the cluster a new spec. The public API has no such call, so this uses the GCS's."""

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

    def read_logs(self, request: ReadLogsRequest) -> ReadLogsResponse:
        return self._call(self._api.ReadLogs, request)

    def read_output(self, job_id: str) -> Iterator[api.ReadJobOutputResponse]:
        """Yield each chunk of a job's output once, even across changes of leader.

        The last message carries the job.
        """
        request = api.ReadJobOutputRequest(job_id=job_id, follow=True)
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
            # A silent job gives no sign that a stream works, so this loop cannot time itself
            # out. Asking for the status raises if the cluster stays away.
            time.sleep(_RETRY_PAUSE_S)
            self.status()

    def _call(
        self,
        method: Callable[..., Reply],
        request: object,
        timeout_s: float = CALL_TIMEOUT_S,
        retry: bool = True,
    ) -> Reply:
        """Make the call, and try it again for a time while the cluster is unavailable."""
        started = time.monotonic()
        while True:
            try:
                reply = method(request, metadata=self._metadata, timeout=timeout_s)
            except grpc.RpcError as error:
                if mismatch := tls_mismatch(error, self.address, self._state_dir):
                    raise mismatch from None
                self._reached |= lacks_leader(error)
                is_unavailable = error.code() == grpc.StatusCode.UNAVAILABLE
                is_expected = self._reached or (is_unavailable and self._is_supervised())
                retry_timeout_s = RETRY_TIMEOUT_S if is_expected else FIRST_CONTACT_TIMEOUT_S
                if is_expected and self._grace_s is not None:
                    retry_timeout_s = self._grace_s
                    # A network that drops packets refuses nothing, so the call runs out of time.
                    is_unavailable |= error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                may_retry = retry and time.monotonic() - started < retry_timeout_s
                if not (is_unavailable and may_retry):
                    raise self._translated(error) from None
                time.sleep(_RETRY_PAUSE_S)
            else:
                self._reached = True
                return reply

    def _translated(self, error: grpc.RpcError) -> Exception:
        """Return the error that the user should see for a failed call."""
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(error.details())
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return NotFound(error.details())
        if error.code() == grpc.StatusCode.UNAVAILABLE and self._is_stopped():
            return ClusterError(
                f"no cluster answers at {self.address}, as its processes are gone: "
                f"{_RESUME_OR_DELETE}"
            )
        return to_cluster_error(error, self.address, self._state_dir)

    def _is_supervised(self) -> bool:
        """True if this is the state directory's cluster, whose supervisor restarts a dead head."""
        state_dir = self._state_dir or StateDir.current()
        return state_dir.stored(ADDRESS) == self.address and state_dir.is_supervised()

    def _is_stopped(self) -> bool:
        """True if this is the state directory's cluster, and none of its processes runs."""
        from roost.local_cluster import process_records, stored_cluster

        state_dir = self._state_dir or StateDir.current()
        is_own = state_dir.stored(ADDRESS) == self.address
        return (
            is_own and stored_cluster.exists(state_dir) and not process_records.running(state_dir)
        )
