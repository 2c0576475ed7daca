"""`roost.why`: the home knows of inputs, the host of starting, and the GCS of all between."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence

from roost.bus.leader_client import LeaderClient
from roost.core.errors import Refused
from roost.core.reasons import Code, Outlook
from roost.internal.calls_pb2 import Call
from roost.sdk import protocol as p
from roost.sdk.protocol import NodeRef, ObjectId, Reason
from roost.v1.status_pb2 import Waiting
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.home.actor_calls import Route
from roost_raylet.home.backlog import Backlog
from roost_raylet.home.creations import Creations, GroupWait
from roost_raylet.home.tasks import Pending
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.table import Objects
from roost_raylet.reasons.call_cycles import find_call_cycle

# Asking why this waits changes nothing, and shows whether the GCS answers.
NO_DEMAND = "-"
_PATIENCE_S = 5.0
_REPORT_PAUSES_S = (0.005, 0.02, 0.05, 0.2)
_MAX_INPUTS_FOLLOWED = 100_000


def reason_of(waiting: Waiting) -> Reason:
    return Reason(waiting.reason, waiting.outlook, waiting.detail, waiting.fix)


def coming(code: Code, detail: str, fix: str = "") -> Reason:
    return Reason(code.value, code.outlook.value, detail, fix)


def no_gcs(leader: LeaderClient) -> Reason:
    if trouble := leader.redis_trouble:
        return coming(Code.PLANNING, trouble)
    return coming(Code.PLANNING, "the GCS does not answer", "see that one is running")


class Why:
    def __init__(
        self,
        peers: Peers,
        leader: LeaderClient,
        objects: Objects,
        creations: Creations,
        reporter: Reporter,
    ) -> None:
        self._peers = peers
        self._leader = leader
        self._objects = objects
        self._creations = creations
        self._reporter = reporter
        peers.answer(p.WhyObject, self.answer)
        peers.answer(p.WhyActor, self.answer)

    async def answer(self, question: p.WhyObject | p.WhyActor | p.WhyGroup) -> p.Answer:
        if isinstance(question, p.WhyObject):
            return p.Answer(reason=await self._object(question.id))
        if isinstance(question, p.WhyActor):
            return p.Answer(reason=await self._actor(question.actor))
        return p.Answer(reason=await self._demand(question.id))

    async def waiting(self, demand_id: str) -> Sequence[Waiting] | None:
        """What the GCS says, or None if it cannot be reached."""
        if self._reporter.is_cut_off or self._leader.redis_trouble:
            return None
        with contextlib.suppress(TimeoutError, Refused):
            async with asyncio.timeout(_PATIENCE_S):
                return (await self._leader.call(Call(why=demand_id))).status.waiting
        return None

    async def _demand(self, demand_id: str) -> Reason | None:
        if (found := await self.waiting(demand_id)) is None:
            return no_gcs(self._leader)
        return reason_of(found[0]) if found else None

    async def _object(self, object_id: ObjectId) -> Reason | None:
        if self._objects.has_value(object_id):
            return None
        if not self._objects.owns(object_id):
            return await self._ask(self._peers.owner_of(object_id), p.WhyObject(object_id))
        maker = self._objects.maker_of(object_id)
        if isinstance(maker, GroupWait):
            return await self._demand(maker.group_id)
        return await self._task(maker) if isinstance(maker, Pending) else None

    async def _actor(self, actor: ObjectId) -> Reason | None:
        """Its owner asks the GCS behind `create_actor` on one stream, so is never too early."""
        owner = self._peers.owner_of(actor)
        if owner != self._peers.me and not self._peers.death_of(owner):
            return await self._ask(owner, p.WhyActor(actor))
        reason = await self._demand(p.hex_of(actor))
        owned = self._creations.actors.get(actor)
        if reason and owned and reason.reason == Code.WAITING_FOR_INPUT:
            return await self._inputs(owned.request.inputs) or reason
        return reason

    async def _task(self, pending: Pending) -> Reason | None:
        line = pending.line
        if isinstance(line, Route) and pending.push:
            reason = await find_call_cycle(self._peers, pending.push[0], line.id)
            return None if pending.over else reason
        if isinstance(line, Route):
            if reason := await self._actor(line.actor):
                return reason
            if not (pending.push or pending.over or line.ahead_of(pending).missing):
                return coming(Code.STARTING, "the call is on its way to its actor")
            pending = line.ahead_of(pending)
        if (
            pending.missing
            and not pending.over
            and (reason := await self._inputs(pending.task.inputs))
        ):
            return reason
        if isinstance(pending.line, Backlog) and not (pending.push or pending.over):
            reason = await self._queued(pending, pending.line)
            if not (pending.push or pending.over):
                return reason
        if isinstance(pending.line, Backlog) and pending.push and not pending.over:
            node, grant = pending.push
            return await self._ask(node, p.WhyPushed(pending.line.id, grant, pending.task.id))
        return None

    async def _queued(self, pending: Pending, backlog: Backlog) -> Reason:
        entries = await self.waiting(backlog.id)
        # A new backlog reaches the GCS through Redis, so the question can overtake it.
        for pause_s in _REPORT_PAUSES_S:
            if entries is None or entries or pending.push or pending.over:
                break
            await asyncio.sleep(pause_s)
            entries = await self.waiting(backlog.id)
        if entries is None:
            return no_gcs(self._leader)
        # Those are about the tasks that have been pushed.
        entries = [entry for entry in entries if entry.reason != Code.PREPARING_ENV]
        # The GCS also counts the tasks that are queued on workers, which are ahead of these.
        place = max(backlog.wanted - backlog.queue.count - len(backlog.leases), 0)
        # The last entry covers whatever the others do not, so a long queue is not read to its end.
        covered = sum(entry.count for entry in entries[:-1])
        ahead = itertools.takewhile(lambda each: each is not pending, backlog.queue)
        place += sum(1 for _ in itertools.islice(ahead, covered))
        for entry in entries:
            if (place := place - entry.count) < 0 or entry is entries[-1]:
                return reason_of(entry)
        return coming(Code.PLANNING, "it has just been submitted, and the GCS has yet to place it")

    async def _inputs(self, inputs: Sequence[ObjectId]) -> Reason | None:
        """Follows the first input that is missing to the task at the start of its chain."""
        if (first := self._first_missing(inputs)) is None:
            return None
        root = first
        for _ in range(_MAX_INPUTS_FOLLOWED):
            maker = self._objects.maker_of(root)
            if not isinstance(maker, Pending) or not (
                more := self._first_missing(maker.task.inputs)
            ):
                break
            root = more
        what = f"it needs {self._name(first)}"
        if root != first:
            what += f", which in turn needs {self._name(root)}"
        if (cause := await self._object(root)) is None:
            return Reason(
                Code.WAITING_FOR_INPUT.value, Outlook.COMING.value, f"{what}, which is running"
            )
        detail = f"{what}, which waits: {cause.reason}: {cause.detail}"
        return Reason(Code.WAITING_FOR_INPUT.value, cause.outlook, detail, cause.fix)

    def _first_missing(self, inputs: Sequence[ObjectId]) -> ObjectId | None:
        return next((key for key in inputs if not self._objects.has_value(key)), None)

    def _name(self, object_id: ObjectId) -> str:
        maker = self._objects.maker_of(object_id)
        if isinstance(maker, GroupWait):
            return f"group {maker.group_id}"
        if isinstance(maker, Pending):
            return f"the result of {maker.task.name}()"
        return f"object {p.hex_of(object_id)}"

    async def _ask(self, node: NodeRef, question: p.Question) -> Reason | None:
        try:
            async with asyncio.timeout(2 * _PATIENCE_S):
                return (await self._peers.ask(node, question)).reason
        except NodeGone as death:
            return coming(Code.PLANNING, str(death))
        except TimeoutError:
            return coming(
                Code.STARTING,
                f"node {p.id_of(node)} does not answer at {p.address_of(node)}",
                "start each raylet with a --host at which the others can reach it",
            )
