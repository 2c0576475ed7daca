"""Finds where a task waits, as far as raylets can tell: for an input, for a lease, or on its host.

The result is a TaskWait, which the GCS completes. This module reads the home's queues and asks
other raylets, but never the GCS. `why` and `wait_scan` use it.
"""

import asyncio
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from roost import protocol as p
from roost.core.explain.crash_loop import crash_loop
from roost.core.model.reasons import ReasonCode, Wording
from roost.internal.events_pb2 import LoggedReason
from roost.internal.reports_pb2 import TaskWait
from roost.protocol import NodeRef, ObjectId
from roost_raylet.background import Background
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.backlog import TaskBacklog
from roost_raylet.home.creations import Creations, GroupWait, OwnedActor
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.links.peers import NodeGone, Peers
from roost_raylet.objects.table import ObjectTable

A = TypeVar("A", bound=p.Answer)

_PEER_TIMEOUT_S = 3.0
_MAX_INPUTS_FOLLOWED = 100_000
# A task that is further back in its queue than this is taken to be the last.
_MAX_PLACE_SEARCHED = 100_000


class WaitLocator:
    """Locates waiting work. For work that runs or has ended, the TaskWait is empty."""

    def __init__(
        self, peers: Peers, objects: ObjectTable, creations: Creations, background: Background
    ) -> None:
        self._peers = peers
        self._objects = objects
        self._creations = creations
        self._cpu_s = background.cpu_s
        # For each missing input that has been followed, the object at the start of its chain.
        # Without this, a scan of a long chain would follow it anew from each of its tasks.
        self._roots: dict[ObjectId, ObjectId] = {}
        self._search_cost_s = 0.0

    async def locate_object(self, object_id: ObjectId) -> TaskWait:
        """Locate the task or group that produces an object. Another owner is asked."""
        if self._objects.has_value(object_id):
            return TaskWait()
        if not self._objects.owns(object_id):
            if owner := self._objects.owners.owner_of(object_id):
                return await self._ask_owner(owner, p.LocateObject(object_id))
            search = "The node that made it is gone or leaving, so its owner is being looked for."
            return _wait_with(_reason(ReasonCode.PLANNING, Wording(search)))
        producer = self._objects.producer_of(object_id)
        if isinstance(producer, GroupWait):
            return TaskWait(demand_id=producer.group_id)
        if isinstance(producer, PendingTask):
            return await self.locate_task(producer)
        return TaskWait()

    async def locate_actor(self, actor: ObjectId) -> TaskWait:
        """Locate an actor: at an input that its constructor lacks, or else at its own demand."""
        owner = self._objects.owners.owner_of(actor)
        if owner and owner != self._peers.me and not self._peers.death_of(owner):
            return await self._ask_owner(owner, p.LocateActor(actor))
        owned = self._creations.actors.get(actor)
        # A replacement waits for its calls, so following it from one of them could go in a circle.
        if owned and not owned.awaits_call:
            wait = await self.locate_constructor(owned)
            if wait.input:
                return wait
        wait = TaskWait(demand_id=p.hex_of(actor))
        if owned and not owned.created:
            wait.reason.CopyFrom(_just_submitted())
        return wait

    async def locate_constructor(self, actor: OwnedActor) -> TaskWait:
        """Locate the input that an actor's constructor lacks, if it lacks one."""
        if actor.awaits_call:
            return await self._locate_inputs(actor.call_inputs)
        if self.may_lack_input(actor) and actor.refs and not actor.ended:
            return await self._locate_inputs(actor.request.inputs)
        return TaskWait()

    def may_lack_input(self, actor: OwnedActor) -> bool:
        """True if an actor was created ahead of its inputs, or one of them has been lost."""
        return actor.spec.awaits_inputs or self._any_lost(actor.request.inputs)

    def concerns_loss(self, pending: PendingTask) -> bool:
        """True if an unfinished task is making a lost result again, or needs one."""
        if pending.ended:
            return False
        return self._any_lost(pending.task.inputs) or bool(self._loss_of(pending))

    async def locate_task(self, pending: PendingTask) -> TaskWait:
        """Locate a task or actor call whose home is this node."""
        wait = await self._place_of(pending)
        wait.lost = self._loss_of(pending) or wait.lost
        return wait

    def _any_lost(self, ids: Iterable[ObjectId]) -> bool:
        lost = self._objects.lost
        return bool(lost) and any(object_id in lost for object_id in ids)

    def _loss_of(self, pending: PendingTask) -> str:
        """Return in words which lost result a task is making again, or "" if none."""
        if not (pending.remake and self._any_lost(pending.remake.ids)):
            return ""
        cause = pending.remake.cause or "it was freed, and is needed again"
        return f"the result of {pending.task.name}() is being made again, because {cause}"

    async def _place_of(self, pending: PendingTask) -> TaskWait:
        """Return where a task waits: for an input, on its host, or in its queue."""
        queue = pending.queue
        if pending.ended:
            return TaskWait()
        if self._any_lost(pending.task.inputs):
            return await self._locate_inputs(pending.task.inputs)
        if queue and pending.push:
            node, grant = pending.push
            (progress,) = await self.progress(node, [(queue.id, grant)])
            if pending.ended or pending.push == (node, grant):
                return pushed_wait(pending, progress)
            # The task was taken back or retried while its host was asked.
            return _wait_with(_just_submitted())
        if crashes := crash_loop_of(pending):
            return _wait_with(_reason(ReasonCode.CRASH_LOOP, crashes))
        if isinstance(queue, ActorRoute):
            return await self._locate_call(pending, queue)
        if isinstance(queue, TaskBacklog):
            with self._searching():
                return _queued_wait(pending, queue)
        return await self._locate_inputs(pending.task.inputs)

    async def progress(self, host: NodeRef, grants: list[tuple[str, int]]) -> Sequence[p.Progress]:
        """Ask a host what has begun under some grants. If it cannot say, that is the reason."""
        answer = await self._ask(host, p.GetProgress(grants))
        if isinstance(answer, p.GrantProgress):
            return answer.progress
        silence = p.Reason(answer.code, answer.outlook, answer.detail, answer.fix)
        return [p.Progress({p.ANY_GROUP: silence})] * len(grants)

    def first_missing(self, inputs: Sequence[ObjectId]) -> ObjectId | None:
        return next((key for key in inputs if not self._objects.has_value(key)), None)

    def forget_searches(self) -> float:
        """Drop the cached chains, and return the CPU time spent on searches since the last call."""
        self._roots = {}
        cost_s, self._search_cost_s = self._search_cost_s, 0.0
        return cost_s

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        """Count the CPU time of the enclosed search, by which scans are paced."""
        began_s = self._cpu_s()
        yield
        self._search_cost_s += self._cpu_s() - began_s

    async def _locate_call(self, pending: PendingTask, route: ActorRoute) -> TaskWait:
        """Locate an actor's call that has not been pushed."""
        on_its_way = _reason(ReasonCode.STARTING, Wording("the call is on its way to its actor"))
        if not route.node:
            wait = await self.locate_actor(route.actor)
            if not wait.input:
                wait.reason.CopyFrom(on_its_way)
            return wait
        ahead = route.ahead_of(pending)
        if ahead.state is TaskState.WAITING:
            return await self._locate_inputs(ahead.task.inputs)
        if ahead is pending or ahead.state not in (TaskState.PUSHED, TaskState.PAUSED):
            return _wait_with(on_its_way)
        wait = await self.locate_task(ahead) if ahead.push else TaskWait()
        if not wait.HasField("reason"):
            detail = f"It is behind {ahead.task.name}(), which may be retried and must go first."
            wait.reason.CopyFrom(
                _reason(ReasonCode.BEHIND_CALL, Wording(detail, "Wait for that call."))
            )
        return wait

    async def _locate_inputs(self, inputs: Sequence[ObjectId]) -> TaskWait:
        """Follow the first input that is missing to the task at the start of its chain."""
        first = self.first_missing(inputs)
        if first is None:
            return TaskWait()
        with self._searching():
            root = self._root_of(first)
        chain = [self._name(first)]
        if root != first:
            chain.append(self._name(root))
        wait = await self.locate_object(root)
        if wait.input:
            chain.append(wait.input)
        wait.input = ", which in turn needs ".join(chain)
        if isinstance(producer := self._objects.producer_of(first), PendingTask):
            wait.lost = self._loss_of(producer) or wait.lost
        return wait

    def _root_of(self, missing: ObjectId) -> ObjectId:
        """Return the last object in a chain of missing inputs, and cache it for the whole chain."""
        followed = [missing]
        for _ in range(_MAX_INPUTS_FOLLOWED):
            known = self._roots.get(followed[-1])
            if known and self._objects.is_awaited(known):
                followed.append(known)
                continue
            producer = self._objects.producer_of(followed[-1])
            if not isinstance(producer, PendingTask):
                break
            next_missing = self.first_missing(producer.task.inputs)
            if next_missing is None:
                break
            followed.append(next_missing)
        root = followed.pop()
        self._roots.update(dict.fromkeys(followed, root))
        return root

    def _name(self, object_id: ObjectId) -> str:
        """Return an object's name for a reason's words."""
        producer = self._objects.producer_of(object_id)
        if isinstance(producer, GroupWait):
            return f"group {producer.group_id}"
        if isinstance(producer, PendingTask):
            return f"the result of {producer.task.name}()"
        return f"object {p.hex_of(object_id)}"

    async def answer(self, question: p.LocateObject | p.LocateActor) -> p.WaitLocation:
        if isinstance(question, p.LocateObject):
            return p.WaitLocation((await self.locate_object(question.id)).SerializeToString())
        return p.WaitLocation((await self.locate_actor(question.actor)).SerializeToString())

    async def _ask_owner(
        self, owner: NodeRef, question: p.LocateObject | p.LocateActor
    ) -> TaskWait:
        answer = await self._ask(owner, question)
        if isinstance(answer, p.WaitLocation):
            return TaskWait.FromString(answer.task_wait)
        return _wait_with(answer)

    async def _ask(self, node: NodeRef, question: p.Question[A]) -> A | LoggedReason:
        """Return another node's answer, or the reason that there is none."""
        try:
            if node not in self._peers.unreachable:
                async with asyncio.timeout(_PEER_TIMEOUT_S):
                    return await self._peers.ask(node, question)
        except NodeGone as death:
            return _reason(ReasonCode.PLANNING, Wording(str(death)))
        except TimeoutError:
            # The question queues behind all else that is on its way there, such as arguments.
            if not self._peers.is_silent(node):
                busy = f"Node {p.id_of(node)} has yet to answer. It or its link may be busy."
                return _reason(ReasonCode.STARTING, Wording(busy))
        words = Wording(
            f"Node {p.id_of(node)} does not answer at {p.address_of(node)}. If that lasts some "
            "seconds, it or the node that cannot reach it is declared dead.",
            "Open the network between the nodes, and start each raylet with a --host at which "
            "the others can reach it.",
        )
        return _reason(ReasonCode.NODE_UNREACHABLE, words)


def reason_on_host(pending: PendingTask, progress: p.Progress) -> p.Reason | None:
    """Return why a task that has been pushed has not begun, or None if it has."""
    if pending.ended or pending.task.id in progress.begun:
        return None
    reasons = progress.reasons
    return reasons.get(pending.task.concurrency_group) or reasons.get(p.ANY_GROUP)


def pushed_wait(pending: PendingTask, progress: p.Progress) -> TaskWait:
    """Return the wait of a task that has been pushed, from its host's answer."""
    wait = TaskWait(lease_id=0 if pending.ended else progress.blocked_lease)
    if found := reason_on_host(pending, progress):
        wait.reason.code, wait.reason.outlook = found.reason, found.outlook
        wait.reason.detail, wait.reason.fix = found.detail, found.fix
    return wait


def crash_loop_of(pending: PendingTask) -> Wording | None:
    """Describe the crash loop of a task or call that is paused in one."""
    if not (pending.crashes and isinstance(pending.queue, TaskBacklog | ActorRoute)):
        return None
    left_ms = pending.queue.paused.left_ms(pending)
    return None if left_ms is None else crash_loop(*pending.crashes, left_ms)


def _queued_wait(pending: PendingTask, backlog: TaskBacklog) -> TaskWait:
    """Return the wait of a task in a backlog, with how many tasks are ahead of it."""
    # The GCS also counts the tasks that are queued on workers, which are ahead of these.
    place = max(backlog.runnable - backlog.queue.count - len(backlog.leases), 0)
    try:
        place += operator.indexOf(itertools.islice(backlog.queue, _MAX_PLACE_SEARCHED), pending)
    except ValueError:
        place += backlog.queue.count
    return TaskWait(demand_id=backlog.id, place=place, reason=_just_submitted())


def _just_submitted() -> LoggedReason:
    words = Wording("it has just been submitted, and the GCS has yet to place it")
    return _reason(ReasonCode.PLANNING, words)


def _wait_with(reason: LoggedReason) -> TaskWait:
    return TaskWait(reason=reason)


def _reason(code: ReasonCode, words: Wording) -> LoggedReason:
    return LoggedReason(code=code, outlook=code.outlook, detail=words.detail, fix=words.fix)
