"""Picks the reason of one task or call that its home raylet has described as a TaskWait.

`roost.why` and the list of all that waits both come through here, so they give the same reason.
"""

from roost.core.feasibility.blockers import blocker_of, outlook_behind
from roost.core.feasibility.call_cycles import Cycles
from roost.core.feasibility.evidence import BehindRunningCall, InCallCycle, ReasonsById, WaitReason
from roost.core.feasibility.reasons import unqueued_reasons
from roost.core.model.reasons import Outlook, ReasonCode
from roost.core.state.cluster import State
from roost.core.state.demands import Backlog
from roost.internal.reports_pb2 import TaskWait


def reason_of_task(
    state: State, wait: TaskWait, reasons: ReasonsById, cycles: Cycles
) -> WaitReason | None:
    """Return what the GCS can add to a raylet's account, or None if it has nothing to add."""
    if demand := state.demand(wait.demand_id):
        of_demand = reasons.get(demand.id) or unqueued_reasons(state, demand)
        if isinstance(demand, Backlog):
            return _at_position(of_demand, wait.place)
        # A reason with a task's name is about one of the actor's calls, not about the actor.
        return next((reason for reason in of_demand if not reason.task_name), None)
    if wait.lease_id in cycles:
        return WaitReason(ReasonCode.DEADLOCK, Outlook.STUCK, 1, InCallCycle(cycles, wait.lease_id))
    if wait.lease_id in state.awaited and wait.reason.code == ReasonCode.BEHIND_CALL:
        blocker = blocker_of(state, wait.lease_id)
        outlook = outlook_behind(blocker, Outlook.QUEUED)
        evidence = BehindRunningCall(wait.reason, blocker)
        return WaitReason(ReasonCode.BEHIND_CALL, outlook, 1, evidence)
    return None


def _at_position(reasons: list[WaitReason], position: int) -> WaitReason | None:
    """Return the reason of the task at this position in a backlog, or the last if it is beyond."""
    queued = [reason for reason in reasons if not reason.outside_queue]
    for reason in queued:
        if position < reason.times:
            return reason
        position -= reason.times
    return queued[-1] if queued else None
