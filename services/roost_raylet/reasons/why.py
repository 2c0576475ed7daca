"""Answers `roost.why` for the drivers and workers of this node.

Raylets find where a task waits, and the GCS says why it waits there. If the GCS cannot be reached,
that outage is the reason.
"""

import asyncio
import contextlib
from collections.abc import Sequence

from roost import protocol as p
from roost.core.explain.task_waits import reason_of_wait
from roost.core.model.errors import Refused
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait
from roost.protocol import Reason
from roost.rpc.leader_client import LeaderClient
from roost.v1.status_pb2 import Waiting
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.reasons.locating import WaitLocator

# The id of no demand. Asking why it waits changes nothing, and shows whether the GCS answers.
NO_DEMAND = "-"
_GCS_TIMEOUT_S = 5.0
_RETRY_PAUSES_S = (0.005, 0.02, 0.05, 0.2)

WhyQuestion = p.WhyObject | p.WhyActor | p.WhyGroup


def reason_of(waiting: Waiting) -> Reason:
    """Return the reason in an entry of the GCS's list of what waits."""
    return Reason(waiting.reason, waiting.outlook, waiting.detail, waiting.fix)


def outage_reason(leader: LeaderClient) -> Reason:
    """Return the reason to give while the GCS cannot be reached."""
    outage = leader.outage
    return Reason(outage.code.value, outage.code.outlook.value, outage.detail, outage.fix)


class WhyResolver:
    """Combines what the locator finds with what the GCS knows."""

    def __init__(self, leader: LeaderClient, locator: WaitLocator, reporter: Reporter) -> None:
        self._leader = leader
        self._locator = locator
        self._reporter = reporter

    async def answer(self, question: WhyQuestion) -> p.WhyAnswer:
        """Say why an object, an actor or a group waits."""
        wait, gcs_reason = await self._find(question)
        # New work reaches the GCS in a report through Redis, so the question can overtake it. Ask
        # again while the GCS knows nothing of the demand.
        for pause_s in _RETRY_PAUSES_S:
            if gcs_reason or not (wait.demand_id and wait.HasField("reason")):
                break
            await asyncio.sleep(pause_s)
            wait, gcs_reason = await self._find(question)
        return p.WhyAnswer(_combine(wait, gcs_reason))

    async def reason_for(self, wait: TaskWait) -> Reason | None:
        """Return the whole reason of a task that has been located, or None if it does not wait."""
        return _combine(wait, await self._gcs_reason(wait))

    async def demand_reasons(self, demand_id: str) -> Sequence[Waiting] | None:
        """Return the GCS's reasons for a demand, or None if the GCS cannot be reached."""
        answer = await self._call_gcs(Call(why=demand_id))
        return None if answer is None else answer.status.waiting

    async def _find(self, question: WhyQuestion) -> tuple[TaskWait, LoggedReason | None]:
        """Locate what a question names, and ask the GCS about that place."""
        if isinstance(question, p.WhyObject):
            wait = await self._locator.locate_object(question.id)
        elif isinstance(question, p.WhyActor):
            wait = await self._locator.locate_actor(question.actor)
        else:
            wait = TaskWait(demand_id=question.id)
        return wait, await self._gcs_reason(wait)

    async def _gcs_reason(self, wait: TaskWait) -> LoggedReason | None:
        """Return what the GCS adds to a wait, or the outage if only the GCS could explain it."""
        if not (wait.demand_id or wait.lease_id):
            return None
        answer = await self._call_gcs(Call(why_task=wait))
        if answer is not None:
            return answer.reason if answer.HasField("reason") else None
        if not wait.demand_id:
            return None
        outage = self._leader.outage
        code, outlook = outage.code, outage.code.outlook
        return LoggedReason(code=code, outlook=outlook, detail=outage.detail, fix=outage.fix)

    async def _call_gcs(self, call: Call) -> Answer | None:
        """Call the GCS. None if it refuses, is too slow, or cannot know of this node's work."""
        if self._reporter.is_cut_off or self._leader.redis_trouble:
            return None
        with contextlib.suppress(TimeoutError, Refused):
            async with asyncio.timeout(_GCS_TIMEOUT_S):
                return await self._leader.call(call)
        return None


def _combine(wait: TaskWait, gcs_reason: LoggedReason | None) -> Reason | None:
    found = reason_of_wait(wait, gcs_reason)
    return None if found is None else Reason(found.code, found.outlook, found.detail, found.fix)
