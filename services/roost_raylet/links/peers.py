"""Carries messages between raylets. Each arrives once and in order, until one end is declared dead.

Nothing above this module has to think about a broken connection. A peer that cannot be reached is
named in this node's reports, and the GCS then declares one of the two dead. This module also
remembers the dead.
"""

import asyncio
import contextlib
import functools
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import structlog

from roost import protocol as p
from roost.core.model.errors import Refused
from roost.core.model.states import NodeState
from roost.internal.calls_pb2 import Call
from roost.internal.raylet_pb2 import Frame
from roost.protocol import Message, NodeRef
from roost.rpc.channels import token_metadata
from roost.rpc.leader_client import LeaderClient
from roost.v1.status_pb2 import Node
from roost_raylet.background import Background, called_back
from roost_raylet.links.peer_streams import Inbound, Outbound

A = TypeVar("A", bound=p.Answer)

SENDER_HEADER = "roost-from"
RECEIVER_HEADER = "roost-to"
_MAX_DEATHS_KEPT = 100_000
_CHECK_PROGRESS_S = 0.5
# After so many checks with no progress, the GCS is asked whether a peer is alive.
_SUSPECT_CHECKS = 2
# After so many, the peer is named in this node's reports.
_UNREACHABLE_CHECKS = 8
# After so many, its silence is given as the reason why work that was sent there waits.
_SILENT_CHECKS = 4
_LISTING_PAUSE_S = 1.0
_GCS_TIMEOUT_S = 2.0

log = structlog.get_logger()


class NodeGone(Exception):
    """The node that was asked has died. The message says how."""


class PeerFault(NodeGone):
    """The node that was asked failed while it worked out its answer, so none will come."""


class _Death:
    """What this node remembers of another's death."""

    def __init__(self, node: NodeRef, cause: str, may_have_begun: bool) -> None:
        # True if it may have begun a task of this node's without reporting on it.
        self.may_have_begun = may_have_begun
        self.message = p.NodeDied(node, cause)
        self.detail = f"node {p.id_of(node)} died: {cause}"


@dataclass
class RoutingTable:
    """What a node does with all that other raylets send it. `routing` has the one table."""

    # By type of message. A handler is given the sender and the message.
    handlers: dict[type, Callable[[NodeRef, Any], None]] = field(default_factory=dict)
    # By type of question: the coroutine function that answers it.
    answerers: dict[type, Callable[[Any], Awaitable[p.Answer]]] = field(default_factory=dict)
    # Called in order for each dead node, with a sentence on how it died.
    death_steps: Sequence[Callable[[NodeRef, str], None]] = ()
    # Gets each message whose handler has raised, with its sender and the fault in words.
    on_fault: Callable[[NodeRef, Message, str], None] = lambda *_: None


class Peers:
    """Sends messages and questions to other raylets, and dispatches theirs by its `routing`.

    A raylet is its own peer too. Messages to itself are handled in a later turn of the loop.
    """

    def __init__(
        self, me: NodeRef, token: str, leader: LeaderClient, background: Background
    ) -> None:
        self.me = me
        # The peers that have acknowledged nothing for some seconds.
        self.unreachable: set[NodeRef] = set()
        self.metadata = token_metadata(token)
        self.open_channel = background.surroundings.open_channel
        self._leader = leader
        self._background = background
        self._loop = asyncio.get_running_loop()
        self._outbound: dict[NodeRef, Outbound] = {}
        self._inbound: dict[NodeRef, Inbound] = {}
        self._local: list[Message] = []
        self._deaths: OrderedDict[NodeRef, _Death] = OrderedDict()
        # The live nodes that have sent WorkEnded.
        self._work_ended: set[NodeRef] = set()
        self._numbers = itertools.count(1)
        # By number: the node that was asked, and what takes its answer.
        self._questions: dict[int, tuple[NodeRef, Callable[[p.Answer | NodeGone], None]]] = {}
        # Nodes that do not answer, until the GCS has been asked about them.
        self._suspects: set[NodeRef] = set()
        self._suspect_checker: asyncio.Task[None] | None = None
        self._stream_watcher: asyncio.Task[None] | None = None
        self._stopped = False
        self.set_routing(RoutingTable())

    def set_routing(self, routing: RoutingTable) -> None:
        """Dispatch by this table from now on, with the link's own messages added to it."""
        self.routing = routing
        routing.handlers[p.AskQuestion] = self._on_question
        routing.handlers[p.Reply] = self._on_reply
        routing.handlers[p.NodeDied] = lambda _, died: self.record_death(died.node, died.cause)
        routing.handlers[p.WorkEnded] = lambda sender, _: self._work_ended.add(sender)
        routing.answerers[p.Ping] = _pong

    def death_of(self, node: NodeRef) -> str | None:
        """Return a sentence on how a node died, or None if it is not known to be dead."""
        return death.detail if (death := self._deaths.get(node)) else None

    def may_have_begun(self, dead: NodeRef) -> bool:
        """True if a dead node may have begun the tasks that it was pushed and did not report on.

        It has not if none of this node's messages got there, or if it had sent WorkEnded.
        """
        return dead not in self._deaths or self._deaths[dead].may_have_begun

    def announce_work_ended(self) -> None:
        """Send WorkEnded to every raylet that has sent anything here."""
        for node in self._inbound:
            self.send(node, p.WorkEnded())

    def announce_death(self, node: NodeRef, dead: NodeRef) -> None:
        """Tell a node of a death, as this node's next message may overtake the GCS's notice."""
        self.send(node, self._deaths[dead].message)

    def list_owners(self, creator: NodeRef, then: Callable[[list[NodeRef]], None]) -> None:
        """Ask the GCS which live nodes may own objects that a node made, however long it takes."""

        async def ask() -> None:
            nodes: Sequence[Node] = ()
            with contextlib.suppress(Refused):
                nodes = (await self._leader.call(Call(list_owners=p.id_of(creator)))).status.nodes
            then([p.node_ref(node.id, node.address) for node in nodes])

        self._background.spawn(ask())

    async def list_nodes(self) -> Sequence[Node]:
        """Return the nodes that the GCS knows. Raises Refused, or TimeoutError while it is away."""
        async with asyncio.timeout(_GCS_TIMEOUT_S):
            return (await self._leader.call(Call(list_nodes=True))).status.nodes

    async def flush(self) -> None:
        """Return when every live peer has handled all that it was sent."""
        pings = [self.ask(node, p.Ping()) for node in self._outbound]
        await asyncio.gather(*pings, return_exceptions=True)

    def send(self, node: NodeRef, message: Message) -> None:
        """Send a message to a raylet. One to a dead node is dropped."""
        if node == self.me:
            if not self._local:
                self._loop.call_soon(self._deliver_local)
            self._local.append(message)
        elif outbound := self.connect(node):
            outbound.link.send(message)

    def connect(self, node: NodeRef) -> Outbound | None:
        """Return the stream to a node, opening it if need be. None if there can be no stream."""
        outbound = self._outbound.get(node)
        if outbound is None and not (node == self.me or node in self._deaths or self._stopped):
            outbound = self._outbound[node] = Outbound(self.open_channel(p.address_of(node)))
            metadata = (*self.metadata, (SENDER_HEADER, self.me), (RECEIVER_HEADER, node))
            outbound.task = self._background.spawn(outbound.run(metadata))
            if self._stream_watcher is None or self._stream_watcher.done():
                self._stream_watcher = self._background.spawn(self._watch_streams())
        return outbound

    def is_silent(self, node: NodeRef) -> bool:
        """True if a node has lately acknowledged nothing. One that is only busy still does."""
        return node in self._outbound and self._outbound[node].stalled_checks >= _SILENT_CHECKS

    def unsent_bytes(self, node: NodeRef) -> int:
        return len(outbound.link.unsent) if (outbound := self._outbound.get(node)) else 0

    async def ask(self, node: NodeRef, question: p.Question[A]) -> A:
        """Ask a raylet a question, and return its answer. Raises NodeGone if none will come."""
        if death := self.death_of(node):
            raise NodeGone(death)
        number = next(self._numbers)
        try:
            answer = await called_back(functools.partial(self._ask, number, node, question))
        finally:
            self._questions.pop(number, None)
        if isinstance(answer, NodeGone):
            raise answer
        if isinstance(answer, p.Fault):
            raise PeerFault(answer.detail)
        return cast(A, answer)

    def request(
        self, node: NodeRef, question: p.Question[A], then: Callable[[A | None], None]
    ) -> None:
        """Ask a question. In a later turn `then` gets the answer, or None if none will come."""

        def on_answer(answer: p.Answer | NodeGone) -> None:
            then(None if isinstance(answer, NodeGone | p.Fault) else cast(A, answer))

        if self.death_of(node):
            self._background.soon(then, None)
        else:
            self._ask(next(self._numbers), node, question, on_answer)

    async def receive(self, sender: NodeRef, frames: AsyncIterator[Frame]) -> AsyncIterator[Frame]:
        """Serve one Deliver stream. An earlier one from that sender may still be open."""
        if self._stopped or sender in self._deaths:
            return
        if sender not in self._inbound:
            self._inbound[sender] = Inbound(functools.partial(self._dispatch, sender))
        async with contextlib.aclosing(self._inbound[sender].serve(frames)) as acknowledgements:
            async for acknowledgement in acknowledgements:
                yield acknowledgement

    def record_death(self, node: NodeRef, cause: str) -> None:
        """Record a node's death, fail the questions that wait for it, and run the death steps."""
        if node in self._deaths or node == self.me:
            return
        outbound = self._outbound.pop(node, None)
        reached = outbound is not None and outbound.offset > 0
        death = self._deaths[node] = _Death(node, cause, reached and node not in self._work_ended)
        self._work_ended.discard(node)
        detail = death.detail
        if len(self._deaths) > _MAX_DEATHS_KEPT:
            self._deaths.popitem(last=False)
        self._inbound.pop(node, None)
        self.unreachable.discard(node)
        if outbound and outbound.task:
            outbound.task.cancel()
        # Those who asked hear of it in a later turn, when every part knows of the death.
        for number in [n for n, (asked, _) in self._questions.items() if asked == node]:
            self._background.soon(self._questions.pop(number)[1], NodeGone(detail))
        for step in self.routing.death_steps:
            try:
                step(node, detail)
            except Exception as error:
                self._log_fault(f"the death of node {p.id_of(node)}", error)

    def stop(self) -> None:
        """Stop sending and handling messages. Peers learn from the GCS that this node is gone.

        One that joined after this node was declared dead gets no notice of that, and asks the GCS
        only once its stream has ended. The process may live on as a new node, so that is done here.
        """
        self._stopped = True
        for inbound in self._inbound.values():
            inbound.close()
        for outbound in self._outbound.values():
            outbound.link.close()

    def _ask(
        self,
        number: int,
        node: NodeRef,
        question: p.Question[p.Answer],
        then: Callable[[p.Answer | NodeGone], None],
    ) -> None:
        self._questions[number] = node, then
        self.send(node, p.AskQuestion(number, question))

    def _deliver_local(self) -> None:
        messages, self._local = self._local, []
        self._dispatch(self.me, messages)

    def _dispatch(self, sender: NodeRef, messages: list[Message]) -> bool:
        """Handle each message, even after a fault in one. Return False if either end is gone."""
        if self._stopped or sender in self._deaths:
            return False
        handlers = self.routing.handlers
        for message in messages:
            try:
                handlers[type(message)](sender, message)
            except Exception as error:
                fault = self._log_fault(type(message).__name__, error)
                self._loop.call_soon(self.routing.on_fault, sender, message, fault)
        return True

    def _log_fault(self, subject: str, error: Exception) -> str:
        """Log a handler's exception, and return it in words."""
        fault = f"the raylet of node {p.id_of(self.me)} failed to handle {subject}: {error!r}"
        log.error(fault, exc_info=error)
        return fault

    def _on_question(self, sender: NodeRef, ask: p.AskQuestion) -> None:
        """Answer a question in the background. If the answerer raises, the reply is a Fault."""

        async def reply() -> None:
            try:
                answer = await self.routing.answerers[type(ask.question)](ask.question)
            except Exception as error:
                answer = p.Fault(self._log_fault(type(ask.question).__name__, error))
            self.send(sender, p.Reply(ask.number, answer))

        self._background.spawn(reply())

    def _on_reply(self, sender: NodeRef, reply: p.Reply) -> None:
        if asked := self._questions.pop(reply.number, None):
            asked[1](reply.answer)

    async def _watch_streams(self) -> None:
        """Note which peers acknowledge nothing. A machine that is gone refuses no connection."""
        while self._outbound:
            await asyncio.sleep(_CHECK_PROGRESS_S)
            stalls = {node: each.check_progress() for node, each in self._outbound.items()}
            self.unreachable = {node for node, n in stalls.items() if n >= _UNREACHABLE_CHECKS}
            for node, checks in stalls.items():
                if checks >= _SUSPECT_CHECKS:
                    self._suspect(node)

    def _suspect(self, node: NodeRef) -> None:
        """Have the GCS asked whether a node is still alive."""
        self._suspects.add(node)
        if self._suspect_checker is None or self._suspect_checker.done():
            self._suspect_checker = self._background.spawn(self._check_suspects())

    async def _check_suspects(self) -> None:
        """Ask the GCS about the nodes that do not answer, and record the deaths that it knows of.

        A node that died before this one joined is in no notice, yet a reference to one of its
        objects can still arrive. The sender's pin lasts until this node knows of the death, and has
        found the present owner.

        One listing serves all nodes that were suspected before it. An earlier one could lack a new
        node.
        """
        while self._suspects:
            suspects, self._suspects = self._suspects, set()
            with contextlib.suppress(Refused, TimeoutError):
                self._record_deaths(suspects, await self.list_nodes())
            await asyncio.sleep(_LISTING_PAUSE_S)

    def _record_deaths(self, suspects: set[NodeRef], nodes: Sequence[Node]) -> None:
        """Record the death of each suspect that a listing lacks or shows as dead."""
        by_id = {node.id: node for node in nodes}
        for node in sorted(suspects):
            found = by_id.get(p.id_of(node))
            if found is None:
                self.record_death(node, "it is no longer in the cluster")
            elif found.state == NodeState.DEAD:
                self.record_death(node, found.detail)
            elif node in self.unreachable:
                log.warning("cannot reach a node that the GCS holds to be alive", node=node)


async def _pong(question: p.Ping) -> p.Ack:
    return p.Ack()
