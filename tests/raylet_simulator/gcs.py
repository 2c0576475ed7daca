"""The production core of the GCS in a small loop, and a raylet's ways to it and to Redis.

Reports, calls, answers and notices each have a connection of their own, so any of them can overtake
another, as they do through Redis and gRPC.
"""

import asyncio
import itertools
from collections import deque
from dataclasses import replace

from roost.core.decide import Decision, Tick, decide, review, review_is_due
from roost.core.decide.deadlines import HEARTBEAT_TIMEOUT_MS
from roost.core.decide.notices import notices_for
from roost.core.fold.turn import Turn
from roost.core.model.errors import Refused
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.schedule.drains import call_off_drain
from roost.core.schedule.preemptions import call_off, preempt
from roost.core.state.cluster import State
from roost.core.state.victims import may_preempt
from roost.core.views.answers import StateReader
from roost.core.views.descriptions import describe
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.store.cluster_store import REPORT_FORMAT
from roost.store.outages import gcs_down
from roost.system.errors import Unavailable
from roost.task_records.rows import unpack_levels
from roost_gcs.node_connections import NodeConnections
from roost_gcs.waiting_calls import Caller, OpenCall, WaitingCalls
from tests.raylet_simulator.network import Wire
from tests.raylet_simulator.world import Mailbox

GCS_HOST = "gcs"
_TICK_S = 0.5
_SPEC = ClusterSpec("simulated", "head", (NodeType("head", {}),)).to_proto()


class Gcs:
    """The leader and its store. It tells the ledger of each decision."""

    def __init__(self, world, network, ledger):
        self.world = world
        self.network = network
        self.state = State()
        self.clients = []
        self.connections = NodeConnections()
        self.waiting = WaitingCalls()
        # By actor id: its limit on restarts, and its backup.
        self.backups = {}
        # The last levels that each home has stored of each job's tasks.
        self.task_levels = {}
        self._ledger = ledger
        self._calls = []
        self._reports = {}
        # The calls of each caller that wait behind one whose report has not been read.
        self._held = {}
        self._notice_streams = {}
        self._is_turn_due = self._is_review_due = False
        self._is_away = False
        self._turn_s = world.pick(5e-4, 2e-3, 0.01)
        decide(self.state, [Call(apply_spec=_SPEC)], 0)
        self._tick()

    @property
    def now_ms(self):
        return int(self.world.now_s * 1000)

    def command(self, **kind):
        """Make a call as a user's command would. A refusal is ignored."""
        self.on_call(Caller(lambda answer: None), Call(**kind))

    def on_call(self, caller, call):
        if caller.gone:
            return
        if call.identify_node:
            self.connections.stream_opened(caller, call.identify_node)
        else:
            self._held.setdefault(caller, deque()).append(call)
            self._wake()

    def on_report(self, report):
        self._reports[report.node.info.id] = report
        self._wake()

    def forget(self, caller):
        self._held.pop(caller, None)
        self.waiting.forget(caller)
        self.connections.stream_closed(caller)

    async def store_task_batch(self, batch):
        self.task_levels[batch.writer] = unpack_levels(batch.levels)

    def follow(self, node_id, host):
        """Return the mailbox in which a node's notices arrive."""
        mailbox = Mailbox()
        self._notice_streams[node_id] = Wire(self.network, GCS_HOST, host), mailbox
        return mailbox

    def time_out(self, node_id):
        """Have a node's heartbeat time out now, and so spare the run the seconds of waiting."""
        if not self._is_away and (heartbeat := self.state.leader_local.nodes.get(node_id)):
            heartbeat.time_ms -= HEARTBEAT_TIMEOUT_MS + 1
            self._publish([], decide(self.state, [Tick()], self.now_ms))

    def call_off_drain(self, node_id):
        """Have a draining node stay, as when an idle one turns out to be needed."""
        if not self._is_away and (node := self.state.nodes.live.get(node_id)):
            turn = Turn(self.state, self.now_ms)
            call_off_drain(turn, node, Cause(code=Cause.NODE_IN_USE, subject=node.as_subject()))
            self._publish([], Decision(turn.events, *notices_for(self.state, turn.events), {}))

    def warn(self, lease_id, grace_ms):
        """Preempt a lease as a review would, and return whether it could be."""
        state = self.state
        if self._is_away or not may_preempt(state, state.leases[lease_id]):
            return False
        turn = Turn(state, self.now_ms)
        state.spec = replace(state.spec, preemption_grace_ms=grace_ms)
        preempt(turn, state.leases[lease_id], Cause(code=Cause.FOR_PRIORITY))
        self._publish([], Decision(turn.events, *notices_for(state, turn.events), {}))
        self.world.loop.call_later(grace_ms / 1000, self._wake)
        return True

    def spare(self, lease_id):
        if not self._is_away and lease_id in self.state.preemptions:
            turn = Turn(self.state, self.now_ms)
            call_off(turn, self.state.leases[lease_id])
            self._publish([], Decision(turn.events, *notices_for(self.state, turn.events), {}))

    def fail_over(self, duration_s):
        """Lose the answers on their way, and be away for a time. Raylets then call again."""
        if self._is_away:
            return False
        self._is_away = True
        for client in self.clients:
            client.disconnect()
        self.world.loop.call_later(duration_s, self._come_back)
        return True

    def _come_back(self):
        self._is_away = False
        self.state.leader_local.tick_ms = None
        for client in self.clients:
            client.connect()
        self._wake()

    def _wake(self):
        if not self._is_turn_due:
            self._is_turn_due = True
            self.world.loop.call_later(self._turn_s, self._take_turn)

    def _take_turn(self):
        self._is_turn_due = False
        if self._is_away:
            return
        calls = []
        for caller, held in list(self._held.items()):
            while held and not self._is_unread(held[0].after):
                calls.append(OpenCall(held.popleft(), caller))
            if not held:
                del self._held[caller]
        reports, self._reports = list(self._reports.values()), {}
        for report in reports:
            self._ledger.on_report(report.node)
        inputs = [*(each.call for each in calls), *reports]
        self._publish(calls, decide(self.state, inputs, self.now_ms))
        if self._held and reports:
            self._wake()

    def _is_unread(self, report):
        if not report.number or report.node_id not in self.state.nodes.live:
            return False
        heartbeat = self.state.leader_local.nodes.get(report.node_id)
        return heartbeat is None or heartbeat.number < report.number

    def _tick(self):
        self.world.loop.call_later(_TICK_S, self._tick)
        if not self._is_away:
            tick = Tick(self.connections.disconnected_nodes(self.state.nodes.live))
            self._publish([], decide(self.state, [tick], self.now_ms))
            if review_is_due(self.state, self.now_ms):
                self._review()

    def _review(self):
        self._is_review_due = False
        if not self._is_away:
            self._publish([], review(self.state, self.now_ms), is_review=True)

    def _publish(self, calls, decision, is_review=False):
        """Send a decision's notices, and answer the calls that it allows."""
        world = self.world
        if decision.wording_fault:
            raise decision.wording_fault
        for position, refusal in decision.refusals.items():
            assert position < len(calls), f"the GCS refused a report: {refusal.message}"
        for event in decision.events if world.trace else ():
            told = describe(event)
            world.say(f"  #{self.state.sequence} {told.kind} {told.subject}: {told.description}")
        if decision.events:
            self._ledger.on_decision(decision)
            if not (self._is_review_due or is_review):
                self._is_review_due = True
                world.loop.call_later(world.pick(0.02, 0.2, 0.4), self._review)
        for node_id in sorted(decision.notices):
            if stream := self._notice_streams.get(node_id):
                stream[0].send(stream[1].put, decision.notices[node_id])
        if calls or decision.events:
            self.waiting.answer(StateReader(self.state, self.now_ms), calls, decision)


class LeaderLink:
    """Stands for a raylet's `LeaderClient`: it sends each open call again to a new leader."""

    redis_trouble = ""
    outage = gcs_down()

    def __init__(self, gcs, host):
        self._gcs = gcs
        self._host = host
        self._numbers = itertools.count(1)
        self._open = {}
        self._caller = None
        gcs.clients.append(self)
        self.connect()

    def call(self, call):
        future = asyncio.get_running_loop().create_future()
        number = call.number = next(self._numbers)
        self._open[number] = call, future
        future.add_done_callback(lambda _: self._open.pop(number))
        if self._caller:
            self._up.send(self._gcs.on_call, self._caller, call)
        return future

    def connect(self):
        self.disconnect()
        network = self._gcs.network
        self._up = Wire(network, self._host, GCS_HOST)
        down = self._down = Wire(network, GCS_HOST, self._host)
        self._caller = Caller(lambda answer: down.send(self._on_answer, answer))
        for call, _ in self._open.values():
            self._up.send(self._gcs.on_call, self._caller, call)

    def disconnect(self):
        if self._caller:
            self._down.break_off()
            self._gcs.forget(self._caller)
            self._caller = None

    def close(self):
        """Close the stream for good, as the raylet has exited. What it sent still arrives."""
        self._gcs.clients.remove(self)
        if self._caller:
            self._up.send(self._gcs.forget, self._caller)

    def _on_answer(self, answer):
        _, future = self._open.get(answer.number, (None, None))
        if future is None or future.done():
            return
        if answer.HasField("refusal"):
            future.set_exception(Refused(answer.refusal.code, answer.refusal.message))
        else:
            future.set_result(answer)


class StoreLink:
    """Stands for a raylet's `ClusterStore`."""

    cluster_id = "simulated"

    def __init__(self, gcs, host):
        self._gcs = gcs
        self._host = host
        self._reports = Wire(gcs.network, host, GCS_HOST)

    async def send_report(self, report):
        if self._gcs.network.is_cut(self._reports.ends):
            raise Unavailable("Redis does not answer")
        report.format = REPORT_FORMAT
        # All nodes report on one stream, so one that has been stored is ahead of any later one.
        stored = asyncio.get_running_loop().create_future()
        self._reports.send(self._store, report, stored)
        await stored

    def follow_node(self, node_id):
        return _read_for_ever(self._gcs.follow(node_id, self._host))

    def _store(self, report, stored):
        self._gcs.on_report(report)
        if not stored.done():
            stored.set_result(None)


class BackupLink:
    """Stands for a raylet's `ActorBackupStore`."""

    def __init__(self, gcs, host):
        self._gcs = gcs
        self._ends = host, GCS_HOST

    async def write(self, actor_id, max_restarts, data):
        (await self._backups())[actor_id] = max_restarts, data
        return True

    async def read(self, actor_id):
        return (await self._backups()).get(actor_id, (None, None))[1]

    async def is_whole(self, actor_id):
        return actor_id in await self._backups()

    async def max_restarts(self, actor_id):
        return (await self._backups()).get(actor_id, (None, None))[0]

    async def actor_ids(self):
        return list(await self._backups())

    async def delete(self, actor_id):
        (await self._backups()).pop(actor_id, None)

    async def epoch(self):
        await self._backups()
        return 1

    async def may_come_back(self):
        return False

    async def _backups(self):
        await asyncio.sleep(self._gcs.network.delay_s(self._ends))
        if self._gcs.network.is_cut(self._ends):
            raise Unavailable("Redis does not answer")
        return self._gcs.backups


async def _read_for_ever(mailbox):
    while True:
        yield await mailbox.get()
