"""Words the wait of one task or call, which may be for an input that itself waits.

A raylet uses it to answer `roost.why`, and the GCS for the list of all that waits, so the two
agree.
"""

from roost.core.model.reasons import Outlook, ReasonCode
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait


def reason_of_wait(wait: TaskWait, from_gcs: LoggedReason | None) -> LoggedReason | None:
    """Join a raylet's account and the reason that the GCS found. None means that the task runs."""
    reason = from_gcs
    if reason is None and wait.HasField("reason"):
        reason = wait.reason
    if wait.input:
        reason = _for_input(wait, reason)
    return _for_lost_result(wait, reason) if wait.lost else reason


def _for_lost_result(wait: TaskWait, reason: LoggedReason | None) -> LoggedReason:
    """Return the reason of work that waits for a rerun, with the outlook and fix of that rerun."""
    code = ReasonCode.RECONSTRUCTING
    if reason is None:
        return LoggedReason(code=code, outlook=code.outlook, detail=f"{wait.lost}; it is running")
    rest = reason.detail if wait.input else f"it waits: {reason.code}: {reason.detail}"
    detail = f"{wait.lost}; {rest}"
    return LoggedReason(code=code, outlook=reason.outlook, detail=detail, fix=reason.fix)


def _for_input(wait: TaskWait, reason: LoggedReason | None) -> LoggedReason:
    """Return the reason of work that lacks an input, given that of the work which makes it."""
    code = ReasonCode.WAITING_FOR_INPUT
    if reason is None:
        detail = f"it needs {wait.input}, which is running"
        return LoggedReason(code=code, outlook=Outlook.COMING, detail=detail)
    detail = f"it needs {wait.input}, which waits: {reason.code}: {reason.detail}"
    return LoggedReason(code=code, outlook=reason.outlook, detail=detail, fix=reason.fix)
