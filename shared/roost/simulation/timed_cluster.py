"""A simulated cluster that jumps from one timer to the next, and wakes only what has news.

So idle time costs nothing, and an event costs the same however many nodes there are. `timed_work`
sets the timers of the work, and this module those of launches, plans and reviews.
"""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from itertools import count

from roost.core.consolidation.moves import next_step_ms
from roost.core.consolidation.search import MoveSearch
from roost.core.consolidation.survey import plan_replacements
from roost.core.decide import Input, review_is_due
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.plan.caps import Headroom
from roost.core.plan.packing import plan_greedily
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import Plan, Problem
from roost.core.state.demands import Ask, GroupAsk
from roost.internal.events_pb2 import Batch
from roost.internal.notices_pb2 import LEASE_STATE_REVOKED, NodeBatch
from roost.internal.reports_pb2 import AutoscalerReport, Report
from roost.internal.types_pb2 import NodeInfo
from roost.simulation.autoscaler import VirtualAutoscaler
from roost.simulation.cluster import SimulatedCluster
from roost.simulation.outcome import LogFollower
from roost.simulation.pacing import EffortBudget
from roost.simulation.provider import VirtualProvider
from roost.simulation.raylet import VirtualRaylet

HEAD_ID = "head"
MAX_NODES = 5000
# The core may ask for reviews for ever. While no work moves, only the first few come on time, the
# next ones ever further apart, and then none.
_PROMPT_REVIEWS = 6
_MAX_IDLE_REVIEWS = 40
# The most plans in a row that change the nodes while no work moves, beyond one for each node.
_MAX_IDLE_PLANS = 1000

_PROVIDER_EVENTS = frozenset(["instance_launched", "instance_stopping"])
_MACHINE_EVENTS = _PROVIDER_EVENTS.union(
    ["move_ended"],
    ["instance_ended", "node_joined", "node_died", "drain_started", "drain_called_off"],
)
# These change nothing that is shown, so they do not make a run last longer.
_QUIET_EVENTS = frozenset(["reason_changed", "hold_started", "hold_ended", "lease_recalled"])


class Phase(IntEnum):
    """The order of what happens at one instant. The scheduler has its turn after each phase."""

    END = auto()
    JOIN = auto()
    ARRIVE = auto()
    WITHDRAW = auto()
    LEAVE = auto()


@dataclass
class _TimedProvider(VirtualProvider):
    """A provider that calls `on_launch` for each launch."""

    on_launch: Callable[[str, NodeType], None] = lambda *_: None

    def launch(self, id: str, node_type: NodeType, now_ms: int) -> None:
        super().launch(id, node_type, now_ms)
        if len(self.launched) > MAX_NODES:
            raise InvalidInput(
                f"the cluster passes the limit of {MAX_NODES:,} workers in a simulation: lower "
                "its max_workers"
            )
        self.on_launch(id, node_type)


class TimedCluster(SimulatedCluster):
    """A cluster that has its minimum workers at time 0, once `start` has been called."""

    def __init__(
        self, spec: ClusterSpec, launch_ms: Mapping[str, int], entries: int | None
    ) -> None:
        """`entries` sets the budgets of effort. With None, there are none."""
        super().__init__(_TimedProvider(on_launch=self._launched))
        self.spec, self._launch_ms = spec, launch_ms
        self.state.leader_local.announces_deaths = False
        self.follower = LogFollower(self.state, 0)
        # How many times work has arrived, started or ended, and when anything last happened.
        self.work_events = 0
        self.last_change_ms = 0
        self.paced = False
        # For the leader's next turn.
        self.inputs: list[Input] = []
        self.to_report: dict[str, None] = {}
        self._timers: list[tuple[int, Phase, int, Callable[[], None]]] = []
        self._timer_numbers = count()
        self._started = False

        self._autoscaler = VirtualAutoscaler(
            self.state, self.provider, partial(plan_cheapest, may_solve=self._may_solve)
        )
        self._solver_budget = EffortBudget(entries)
        self._review_budget, self._plan_budget = EffortBudget(entries), EffortBudget(entries)
        self._search, self._search_budget = MoveSearch(self._plan_moves), EffortBudget(entries)
        self._searched_ms = 0
        # When time alone next takes a move further.
        self._move_step_ms: int | None = None
        self._idle_reviews = self._idle_plans = 0
        # What has changed since the last plan.
        self._has_changed = self._machines_changed = False
        self._planned_ms = 0
        # The asks that the last plan left waiting, if it had nothing to propose or to wait for.
        self._hopeless: set[Ask | GroupAsk] = set()
        self._planned_for_work = False
        self._headroom: Headroom | None = None
        self._needs_reconciling = False
        self._idle_ids: set[str] = set()
        # By group id and position: the id of each placed bundle's node.
        self._bundle_nodes: dict[tuple[str, int], str] = {}

    def start(self) -> None:
        """Start the head and the minimum workers."""
        head = self.spec.types[self.spec.head_type]
        self.apply(self.spec)
        self.join(HEAD_ID, self.provider.resources_of(head), head.labels, head=True)
        self._run_instant()
        self._started = True

    def at(self, time_ms: int, phase: Phase, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time_ms, phase, next(self._timer_numbers), action))

    def note_work(self) -> None:
        """Note that some work has arrived, started or ended."""
        self.work_events += 1
        self.last_change_ms = self.now_ms
        self._idle_reviews = self._idle_plans = 0

    def run(self, until_ms: int | None) -> None:
        """Run until nothing more can happen, or at most until a time."""
        while (time_ms := self._next_ms()) is not None:
            if until_ms is not None and time_ms > until_ms:
                return
            self.now_ms = time_ms
            self._run_instant()

    def append(self, batch: Batch) -> None:
        self.follower.note(batch)
        for event in batch.events:
            kind = event.WhichOneof("kind")
            if kind not in _QUIET_EVENTS:
                self.last_change_ms = self.now_ms
            self._has_changed |= kind != "reason_changed"
            if kind in _MACHINE_EVENTS:
                self._machines_changed, self._headroom = True, None
                self._needs_reconciling |= kind in _PROVIDER_EVENTS
            if kind == "node_joined":
                self._note_if_idle(event.node_joined.id)
            elif kind == "preemption_started":
                self.at(event.preemption_started.deadline_ms, Phase.END, self._take_a_turn)
            elif kind == "lease_ended":
                self._note_if_idle(self.state.ended_leases[event.lease_ended.id].node_id)
            elif kind == "bundle_freed":
                freed = event.bundle_freed
                self._note_if_idle(self._bundle_nodes.pop((freed.group_id, freed.index)))
            elif kind == "group_placed":
                for placed in event.group_placed.bundles:
                    self._bundle_nodes[event.group_placed.id, placed.index] = placed.node_id

    def notify(self, raylet: VirtualRaylet, batch: NodeBatch) -> None:
        id = raylet.info.id
        # The GCS waits for no answer to a grant.
        if any(n.lease.state == LEASE_STATE_REVOKED or n.node.id == id for n in batch.notices):
            self.to_report[id] = None
        raylet.read(batch, self.now_ms)
        if raylet.dead:
            del self.raylets[id]
            self.to_report.pop(id, None)

    def new_raylet(self, info: NodeInfo) -> VirtualRaylet:
        return VirtualRaylet(info)

    def report_of(self, id: str) -> Input:
        return self.raylets[id].report()

    def settle(self) -> None:
        """Exchange reports and notices until none is left."""
        while self.inputs or self.to_report or self._needs_reconciling:
            inputs, self.inputs = self.inputs, []
            ids, self.to_report = self.to_report, {}
            inputs += map(self.report_of, ids)
            if self._needs_reconciling:
                self._needs_reconciling = False
                inputs.append(self._autoscaler.reconcile(self.now_ms))
            self.turn(*inputs)

    def _take_a_turn(self) -> None:
        """Have the leader take a turn, in which it stops the preempted work that is due."""
        self.to_report[HEAD_ID] = None

    def _note_if_idle(self, id: str) -> None:
        """Have the autoscaler look at a node that has fallen idle, once it could leave."""
        node = self.state.nodes.live.get(id)
        if node and node.drain and not node.in_use:
            # Only a report ends a drain.
            self.to_report[id] = None
        if node and node.could_leave and self._may_shrink(node.info.node_type):
            self._idle_ids.add(id)
            node_type = self.spec.types[node.info.node_type]
            self._plan_by(self.now_ms + self.spec.idle_timeout_of(node_type))

    def _may_shrink(self, name: str) -> bool:
        bounds = self.spec.bounds[name]
        return bounds.minimum < bounds.maximum

    def _plan_by(self, time_ms: int) -> None:
        due_ms = self._autoscaler.plan_at_ms
        self._autoscaler.plan_at_ms = time_ms if due_ms is None else min(due_ms, time_ms)

    def _launched(self, id: str, node_type: NodeType) -> None:
        takes_ms = self._launch_ms.get(node_type.name, 0) if self._started else 0
        self.at(self.now_ms + takes_ms, Phase.JOIN, partial(self._boot, id, node_type))

    def _boot(self, id: str, node_type: NodeType) -> None:
        """Start the raylet of an instance, unless its launch has been cancelled."""
        if id in self.provider.launched:
            resources = self.provider.resources_of(node_type)
            info = NodeInfo(id=id, resources=resources, labels=node_type.labels, instance_id=id)
            self.raylets[id], self.to_report[id] = self.new_raylet(info), None

    def _next_ms(self) -> int | None:
        """Return when something is next due, or None if nothing more can happen."""
        times = [self._timers[0][0]] if self._timers else []
        due_ms = self._plan_due_ms(), self._search_due_ms(), self._move_step_ms
        times += (each for each in due_ms if each is not None)
        review_ms = self.state.leader_local.review_ms
        is_wanted = review_ms is not None and self._idle_reviews < _MAX_IDLE_REVIEWS
        if is_wanted and (not self._timers or self._review_budget.allows(self.work_events)):
            late = self._idle_reviews - _PROMPT_REVIEWS
            times.append(max(review_ms or 0, self.now_ms + (1000 << late if late >= 0 else 0)))
        return max(min(times), self.now_ms) if times else None

    def _run_instant(self) -> None:
        """Do all that is due now, and all that follows from it at once."""
        timers = self._timers
        if self._move_step_ms is not None and self._move_step_ms <= self.now_ms:
            self.at(self.now_ms, Phase.END, self._take_a_turn)
        while True:
            while timers and timers[0][0] <= self.now_ms:
                now = timers[0][:2]
                while timers and timers[0][:2] == now:
                    heapq.heappop(timers)[3]()
                self.settle()
            self._review()
            if not (
                self._plan() or self._consolidate() or (timers and timers[0][0] <= self.now_ms)
            ):
                self._move_step_ms = next_step_ms(self.state, self.now_ms)
                return

    def _review(self) -> None:
        """Let the leader recall leases and hold resources, if anything waits."""
        state = self.state
        if not (state.queues or state.explained or state.preemptions):
            state.leader_local.review_ms = None
        elif not self.review_due and not review_is_due(state, self.now_ms):
            return
        elif self._timers and not self._review_budget.allows(self.work_events):
            self.paced = True
        else:
            self._idle_reviews += 1
            self._review_budget.spend(state)
            self.review()
            self.settle()

    def _plan(self) -> bool:
        """Let the autoscaler plan, if that is due. True if the cluster changed for it."""
        state, autoscaler = self.state, self._autoscaler
        if self._has_changed and self._could_act():
            is_pressing = self._machines_changed or not self._hopeless.issuperset(state.queues)
            if is_pressing or not self._timers or self._plan_budget.allows(self.work_events):
                self._plan_by(self.now_ms)
            self.paced |= not self._plan_budget.allows(self.work_events)
        if (due_ms := self._plan_due_ms()) is None or due_ms > self.now_ms:
            return False
        self._has_changed = self._machines_changed = False
        self._planned_ms, self._planned_for_work = self.now_ms, bool(state.queues)
        if self._started:
            self._plan_budget.spend(state)
        sequence, report = state.sequence, autoscaler.plan(self.now_ms)
        self._hopeless = set()
        if not report.autoscaler.HasField("proposal"):
            if not self._is_launching():
                self._hopeless.update(state.queues)
            return False
        self._idle_plans += 1
        if self._idle_plans > _MAX_IDLE_PLANS + MAX_NODES:
            raise InvalidInput(
                f"the cluster never comes to rest: after {self.now_ms // 1000:,} s its autoscaler "
                "still changes it, though no work starts or ends"
            )
        self.inputs.append(report)
        self.settle()
        return state.sequence != sequence

    def _consolidate(self) -> bool:
        """Let the autoscaler look for moves, if that is due. True if one began."""
        if (due_ms := self._search_due_ms()) is None or due_ms > self.now_ms:
            return False
        state, search, sequence = self.state, self._search, self.state.sequence
        self.paced |= not self._search_budget.allows(self.work_events)
        search.ranked = search.attempts = 0
        proposal, self._searched_ms = search.propose(state, self.now_ms), self.now_ms
        self._search_budget.spend_on_search(state, search.ranked, search.attempts)
        if proposal:
            self.inputs.append(Report(autoscaler=AutoscalerReport(proposal=proposal)))
            self.settle()
        return state.sequence != sequence

    def _search_due_ms(self) -> int | None:
        if (due_ms := self._search.due_ms(self.state)) is None:
            return None
        return max(due_ms, self._searched_ms + self._search_budget.pause_ms(self.work_events))

    def _plan_moves(self, problem: Problem) -> Plan:
        if not self._search_budget.allows(self.work_events):
            return plan_greedily(problem)
        self._search_budget.spend_on_solver(len(problem.requests))
        return plan_replacements(problem)

    def _plan_due_ms(self) -> int | None:
        if (due_ms := self._autoscaler.plan_at_ms) is None:
            return None
        return max(due_ms, self._planned_ms + self._plan_budget.pause_ms(self.work_events))

    def _may_solve(self, requests: int) -> bool:
        """True if the planner may run its solver, and need not settle for its greedy plan."""
        if allowed := self._solver_budget.allows(self.work_events):
            self._solver_budget.spend_on_solver(requests)
        self.paced |= not allowed
        return allowed

    def _could_act(self) -> bool:
        """False if a plan could only confirm the last one, or wait for an idle timeout."""
        if self._machines_changed or self._is_launching():
            return True
        if not (self.state.queues or self._planned_for_work):
            return False
        headroom = self._headroom = self._headroom or Headroom.of(self.state)
        if any(map(headroom.may_launch, self.spec.types)):
            return True
        live = self.state.nodes.live
        self._idle_ids = {id for id in self._idle_ids if id in live and live[id].could_leave}
        return bool(self._idle_ids)

    def _is_launching(self) -> bool:
        # The head is the one raylet that has no instance.
        return len(self.provider.launched) >= len(self.raylets)
