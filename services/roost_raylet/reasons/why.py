"""`roost.why`: raylets find where a task waits, and the GCS says why it waits there."""

import asyncio
import contextlib
from collections.abc import Sequence

from roost.bus.leader_client import LeaderClient
from roost.core.errors import Refused
from roost.core.why.task_waits import reason_of_wait
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait
from roost.sdk import protocol as p
from roost.sdk.protocol import Reason
from roost.v1.status_pb2 import Waiting
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.reasons.locating import Locator

# Asking why this waits changes nothing, and shows whether the GCS answers.
NO_DEMAND = "-"
_PATIENCE_S = 5.0
_REPORT_PAUSES_S = (0.005, 0.02, 0.05, 0.2)

Question = p.WhyObject | p.WhyActor | p.WhyGroup


def reason_of(waiting: Waiting) -> Reason:
    return Reason(waiting.reason, waiting.outlook, waiting.detail, waiting.fix)


def no_gcs(leader: LeaderClient) -> Reason:
    outage = leader.outage
    return Reason(outage.code.value, outage.code.outlook.value, outage.detail, outage.fix)


class Why:
    def __init__(self, leader: LeaderClient, locator: Locator, reporter: Reporter) -> None:
        self._leader = leader
        self._locator = locator
        self._reporter = reporter

    async def answer(self, question: Question) -> p.Answer:
        wait, cause = await self._find(question)
        # New work reaches the GCS through Redis, so the question can overtake it.
        for pause_s in _REPORT_PAUSES_S:
            if cause or not (wait.demand_id and wait.HasField("reason")):
                break
            await asyncio.sleep(pause_s)
            wait, cause = await self._find(question)
        found = reason_of_wait(wait, cause)
        return p.Answer(reason=found and Reason(found.code, found.outlook, found.detail, found.fix))

    async def waiting(self, demand_id: str) -> Sequence[Waiting] | None:
        """What the GCS says, or None if it cannot be reached."""
        answer = await self._ask(Call(why=demand_id))
        return answer and answer.status.waiting

    async def _find(self, question: Question) -> tuple[TaskWait, LoggedReason | None]:
        if isinstance(question, p.WhyObject):
            wait = await self._locator.object(question.id)
        elif isinstance(question, p.WhyActor):
            wait = await self._locator.actor(question.actor)
        else:
            wait = TaskWait(demand_id=question.id)
        if not (wait.demand_id or wait.lease_id):
            return wait, None
        answer = await self._ask(Call(why_task=wait))
        if answer is not None:
            return wait, answer.cause if answer.HasField("cause") else None
        if not wait.demand_id:
            return wait, None
        away = no_gcs(self._leader)
        cause = LoggedReason(code=away.reason, outlook=away.outlook, detail=away.detail)
        cause.fix = away.fix
        return wait, cause

    async def _ask(self, call: Call) -> Answer | None:
        if self._reporter.is_cut_off or self._leader.redis_trouble:
            return None
        with contextlib.suppress(TimeoutError, Refused):
            async with asyncio.timeout(_PATIENCE_S):
                return await self._leader.call(call)
        return None
