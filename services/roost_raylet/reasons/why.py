"""`roost.why`: raylets find where a task waits, and the GCS says why it waits there."""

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
from roost_raylet.reasons.locating import Locator

# Asking why this waits changes nothing, and shows whether the GCS answers.
NO_DEMAND = "-"
_PATIENCE_S = 5.0
_REPORT_PAUSES_S = (0.005, 0.02, 0.05, 0.2)

WhyQuestion = p.WhyObject | p.WhyActor | p.WhyGroup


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

    async def answer(self, question: WhyQuestion) -> p.WaitReason:
        wait, cause = await self._find(question)
        # New work reaches the GCS through Redis, so the question can overtake it.
        for pause_s in _REPORT_PAUSES_S:
            if cause or not (wait.demand_id and wait.HasField("reason")):
                break
            await asyncio.sleep(pause_s)
            wait, cause = await self._find(question)
        return p.WaitReason(_reason(wait, cause))

    async def complete(self, wait: TaskWait) -> Reason | None:
        """Give the whole reason of a task that has been located."""
        return _reason(wait, await self._cause(wait))

    async def waiting(self, demand_id: str) -> Sequence[Waiting] | None:
        """What the GCS says, or None if it cannot be reached."""
        answer = await self._ask(Call(why=demand_id))
        return answer and answer.status.waiting

    async def _find(self, question: WhyQuestion) -> tuple[TaskWait, LoggedReason | None]:
        if isinstance(question, p.WhyObject):
            wait = await self._locator.object(question.id)
        elif isinstance(question, p.WhyActor):
            wait = await self._locator.actor(question.actor)
        else:
            wait = TaskWait(demand_id=question.id)
        return wait, await self._cause(wait)

    async def _cause(self, wait: TaskWait) -> LoggedReason | None:
        """Return what the GCS adds to a wait, or the outage if only the GCS could explain it."""
        if not (wait.demand_id or wait.lease_id):
            return None
        if (answer := await self._ask(Call(why_task=wait))) is not None:
            return answer.cause if answer.HasField("cause") else None
        if not wait.demand_id:
            return None
        outage = self._leader.outage
        code, outlook = outage.code, outage.code.outlook
        return LoggedReason(code=code, outlook=outlook, detail=outage.detail, fix=outage.fix)

    async def _ask(self, call: Call) -> Answer | None:
        if self._reporter.is_cut_off or self._leader.redis_trouble:
            return None
        with contextlib.suppress(TimeoutError, Refused):
            async with asyncio.timeout(_PATIENCE_S):
                return await self._leader.call(call)
        return None


def _reason(wait: TaskWait, cause: LoggedReason | None) -> Reason | None:
    found = reason_of_wait(wait, cause)
    return None if found is None else Reason(found.code, found.outlook, found.detail, found.fix)
