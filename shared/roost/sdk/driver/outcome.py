"""Tells the GCS of the uncaught exception that ends a driver, so that its job can say why.

Python tells a program neither its own exit status, nor whether an exception will be caught. So only
an exit handler knows that a driver has failed, and by then `shutdown` may have ended the job.
"""

import contextlib
import sys
import traceback
from dataclasses import dataclass, field

from roost.core.model.phrases import exception_of
from roost.internal.calls_pb2 import EndJob
from roost.internal.causes_pb2 import Cause
from roost.protocol.wire import printable
from roost.sdk.client import failures
from roost.system.errors import ClusterError

END_JOB_TIMEOUT_S = 2.0
_ERROR_CHARACTERS, _TRACEBACK_CHARACTERS = 500, 8000


@dataclass(frozen=True)
class JobContact:
    """A job, and how to reach its cluster once its session has closed."""

    job_id: str
    address: str
    token: str = field(repr=False)

    def report(self, failure: Cause) -> None:
        """Mark the job as failed, if its cluster answers soon."""
        import grpc

        from roost.internal.calls_pb2_grpc import GcsStub
        from roost.rpc.channels import token_metadata
        from roost.rpc.introduction import credentials_for

        request, metadata = EndJob(id=self.job_id, failure=failure), token_metadata(self.token)
        with (
            contextlib.suppress(grpc.RpcError, ClusterError),
            credentials_for(self.address, self.token, END_JOB_TIMEOUT_S).open(
                self.address
            ) as channel,
        ):
            GcsStub(channel).FailJob(request, timeout=END_JOB_TIMEOUT_S, metadata=metadata)


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending this program, if one is. Call it in an exit handler."""
    # A prompt, pytest and others go on after an error, and leave it there for a debugger.
    frames = getattr(sys, "last_traceback", None)
    if hasattr(sys, "ps1") or (frames and frames.tb_frame.f_back):
        return None
    return getattr(sys, "last_value", None)


def failure_of(error: BaseException | None) -> Cause | None:
    """Return why a job has failed that ends with this exception, or None if it has not."""
    if error is None or isinstance(error, SystemExit):
        return None
    cause = Cause(code=Cause.DRIVER_RAISED, text=printable(type(error).__name__))
    # Describing an exception runs the user's code, which may raise anything.
    with contextlib.suppress(Exception):
        cause.failed_ids.extend(failures.failed_ids(error))
        line = failures.last_line(failures.original_of(error))
        # A dead actor's error quotes its constructor's traceback, which ends with the cause.
        cause.text = printable(exception_of(line)[:_ERROR_CHARACTERS])
        lines = "".join(traceback.format_exception(error)).rstrip()
        cause.traceback = printable(lines[-_TRACEBACK_CHARACTERS:])
    return cause
