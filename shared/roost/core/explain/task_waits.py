"""The reason of a task or call that its raylet has described as a TaskWait.

`roost.why` and the list of all that waits both come through here, so they give the same reason.
"""

from collections.abc import Mapping

from roost.core.explain.blocked import call_cycle, with_blocker
from roost.core.explain.explainer import Reason, outside_the_queues
from roost.core.feasibility.call_cycles import Cycles
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Backlog
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait


def find_cause(
    state: State, wait: TaskWait, reasons: Mapping[str, list[Reason]], cycles: Cycles
) -> LoggedReason | None:
    """Return what the GCS can add to a raylet's account, or None if it has nothing to add."""
    if demand := state.demand(wait.demand_id):
        its = reasons.get(demand.id) or outside_the_queues(state, demand)
        if not isinstance(demand, Backlog):
            # A reason with a task's name is about one of the actor's calls.
            return next((reason.logged() for reason in its if not reason.task_name), None)
        queued, place = [reason for reason in its if not reason.outside_queue], wait.place
        for reason in queued:
            if (place := place - reason.times) < 0 or reason is queued[-1]:
                return reason.logged()
    elif wait.lease_id in cycles:
        return _reason(ReasonCode.DEADLOCK, Outlook.STUCK, call_cycle(state, cycles, wait.lease_id))
    elif wait.lease_id in state.awaited and wait.reason.code == ReasonCode.BEHIND_CALL:
        words = Wording(wait.reason.detail, wait.reason.fix)
        return _reason(
            ReasonCode.BEHIND_CALL, *with_blocker(state, wait.lease_id, Outlook.QUEUED, words)
        )
    return None


def reason_of_wait(wait: TaskWait, cause: LoggedReason | None) -> LoggedReason | None:
    """Join a raylet's account and the cause that the GCS found. None means that the task runs."""
    if cause is None and wait.HasField("reason"):
        cause = wait.reason
    if not wait.input:
        return cause
    if cause is None:
        running = Wording(f"it needs {wait.input}, which is running")
        return _reason(ReasonCode.WAITING_FOR_INPUT, Outlook.COMING, running)
    detail = f"it needs {wait.input}, which waits: {cause.code}: {cause.detail}"
    return _reason(ReasonCode.WAITING_FOR_INPUT, cause.outlook, Wording(detail, cause.fix))


def _reason(code: ReasonCode, outlook: str, words: Wording) -> LoggedReason:
    return LoggedReason(code=code, outlook=outlook, detail=words.detail, fix=words.fix)
