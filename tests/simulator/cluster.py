"""The virtual cluster with a bad network, a GCS that crashes, and autoscalers that lag."""

import contextlib
from collections import Counter, deque
from dataclasses import dataclass, fields, replace

from roost.core.decide import Tick, decide
from roost.core.model.errors import Refused
from roost.core.snapshot import capture, restore
from roost.core.views.descriptions import describe
from roost.internal.calls_pb2 import Call
from tests.simulator import safety
from tests.simulator.consolidation import MoveLedger
from tests.simulator.workload import draw_queues
from tests.virtual.autoscaler import Autoscaler
from tests.virtual.cluster import VirtualCluster

# A new leader reads again the reports that the last one had not trimmed.
UNTRIMMED_REPORTS = 16
# The calls that may be repeated late. The others set a level, which a late repeat would rightly set
# back.
_CALLS_WITH_IDS = ("start_job", "create_actor", "create_group", "kill_actor", "remove_group")


@dataclass
class Rates:
    """The chance of each fault, every time that it could strike."""

    report_lost: float = 0
    report_repeated: float = 0
    report_late: float = 0
    notices_late: float = 0
    call_repeated: float = 0
    autoscaler_lags: float = 0
    gcs_crash_before_append: float = 0
    # This is not a fault, but it decides which state a restart begins with.
    snapshot_taken: float = 0

    @classmethod
    def drawn(cls, random):
        rates = cls(*(random.choice([0, 0.05, 0.25]) for _ in fields(cls)))
        rates.gcs_crash_before_append /= 5
        return rates


class FaultyCluster(VirtualCluster):
    """A virtual cluster in which faults strike at random, at the rates in `rates`."""

    def __init__(self, spec, random, trace, queues_random=None):
        """With `queues_random`, every spec that is applied gets queues that are drawn from it."""
        self.queues_random = queues_random
        self.random, self.trace, self.rates = random, trace, Rates()
        self.faults = Counter()
        self.ledger, self.moves = safety.Ledger(), MoveLedger()
        # (when it arrives, a report or a call)
        self.in_flight = []
        self.stored_reports = deque(maxlen=UNTRIMMED_REPORTS)
        self.second_autoscaler = None
        super().__init__(spec)
        self.deliver(Tick())

    @property
    def autoscalers(self):
        first = self.autoscaler if self.autoscaler_runs else None
        return [each for each in (first, self.second_autoscaler) if each]

    def apply(self, spec):
        if self.queues_random:
            spec = replace(spec, queues=draw_queues(self.queues_random))
            self.say(f"the queues are {spec.queues}")
        super().apply(spec)

    def say(self, text):
        if self.trace:
            self.trace(f"{self.now_ms / 1000:8.2f}  {text}")

    def note(self, fault, subject=""):
        self.faults[fault] += 1
        self.say(f"! {fault} {subject}")

    def strikes(self, fault, subject=""):
        """Draw whether this fault strikes now, and note it if it does."""
        struck = self.random.random() < getattr(self.rates, fault)
        if struck:
            self.note(fault, subject)
        return struck

    def exchange(self):
        """Run one round of every service's loop. Return whether anything came of it."""
        before = len(self.log), len(self.provider.launched)
        self.start_instances()
        with contextlib.suppress(Refused):
            self.step_deployments()
        for id, raylet in self.raylets.items():
            raylet.behind = bool(raylet.inbox) and self.strikes("notices_late", id)
        self.send(*self.step_raylets())
        if self.head.dead:
            self.start_head(f"head.{len(self.log)}")
        for autoscaler in self.autoscalers:
            if not self.strikes("autoscaler_lags"):
                autoscaler.follow()
            self.send(autoscaler.reconcile(self.now_ms), autoscaler.plan(self.now_ms))
        self.deliver(Tick(frozenset(self.state.nodes.live.keys() - self.raylets.keys())))
        self.review()
        if self.strikes("snapshot_taken"):
            self.snapshot = capture(self.state)
        safety.check_outside(self)
        return before != (len(self.log), len(self.provider.launched))

    def send(self, *reports):
        for report in reports:
            sender = report.node.info.id or "autoscaler"
            if self.strikes("report_lost", sender):
                continue
            self._post(report, late=self.strikes("report_late", sender))
            if self.strikes("report_repeated", sender):
                self._post(report, late=True)

    def call(self, **kind):
        call = Call(**kind)
        self.ledger.asked(call)
        self.deliver(call)
        self.ledger.acknowledged(call)
        if self.strikes("call_repeated"):
            self._post(call, late=call.WhichOneof("kind") in _CALLS_WITH_IDS)
            self.deliver()

    def deliver(self, *inputs):
        """Run one turn of the leader, on these inputs and on all that has arrived."""
        arrived = [each for due_ms, each in self.in_flight if due_ms <= self.now_ms]
        self.in_flight = [entry for entry in self.in_flight if entry[0] > self.now_ms]
        reports = [each for each in arrived if not isinstance(each, Call)]
        repeats = [each for each in arrived if isinstance(each, Call)]
        if self.strikes("gcs_crash_before_append"):
            decide(self.state, [*inputs, *repeats, *reports], self.now_ms)
            self.state = self.followed
            self.restart_gcs()
        self.stored_reports += reports
        if repeats:
            # Nobody waits for these answers any more.
            with contextlib.suppress(Refused):
                self.turn(*repeats)
        self.turn(*inputs, *reports)

    def store(self, decision):
        for event in decision.events if self.trace else ():
            told = describe(event)
            self.say(f"    #{self.state.sequence} {told.kind} {told.subject}: {told.description}")
        super().store(decision)
        self.ledger.check(self, decision.events)
        self.moves.check(self.state, decision.events)

    def restart_gcs(self):
        before, self.state, self.review_due = self.state, self.recover(), True
        safety.check_same(before, self.state, "what a new leader recovers")
        safety.check_same(before, restore(capture(before)), "its snapshot")
        stored = list(self.stored_reports)
        page = self.random.randint(0, len(stored))
        self.turn(*stored[:page])
        self.turn(*stored[page:])

    def new_autoscaler(self):
        return Autoscaler(self.log, self.recover(), self.provider)

    def _post(self, message, late):
        delay_ms = self.random.choice([1, 1000, 3000, 8000]) if late else 0
        self.in_flight.append((self.now_ms + delay_ms, message))
