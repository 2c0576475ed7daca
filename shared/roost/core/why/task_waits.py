"""The reason of a task or call that its raylet has described as a TaskWait.

`roost.why` and the list of all that waits both come through here, so they give the same reason.
"""

from collections.abc import Mapping

from roost.core.call_cycles import Cycles
from roost.core.demands import Backlog
from roost.core.reasons import Code, Outlook, Wording
from roost.core.state import State
from roost.core.why.blocked import call_cycle, with_blocker
from roost.core.why.explain import Reason, outside_the_queues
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
        return _reason(Code.DEADLOCK, Outlook.STUCK, call_cycle(state, cycles, wait.lease_id))
    elif wait.lease_id in state.awaited and wait.reason.code == Code.BEHIND_CALL:
        words = Wording(wait.reason.detail, wait.reason.fix)
        return _reason(Code.BEHIND_CALL, *with_blocker(state, wait.lease_id, Outlook.QUEUED, words))
    return None


def reason_of_wait(wait: TaskWait, cause: LoggedReason | None) -> LoggedReason | None:
    """Join a raylet's account and the cause that the GCS found. None means that the task runs."""
    if cause is None and wait.HasField("reason"):
        cause = wait.reason
    if not wait.input:
        return cause
    if cause is None:
        running = Wording(f"it needs {wait.input}, which is running")
        return _reason(Code.WAITING_FOR_INPUT, Outlook.COMING, running)
    detail = f"it needs {wait.input}, which waits: {cause.code}: {cause.detail}"
    return _reason(Code.WAITING_FOR_INPUT, cause.outlook, Wording(detail, cause.fix))


def _reason(code: Code, outlook: str, words: Wording) -> LoggedReason:
    return LoggedReason(code=code, outlook=outlook, detail=words.detail, fix=words.fix)
