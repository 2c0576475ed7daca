"""The autoscaler's two loops around the production planner, as steps that a caller takes."""

from roost.core.autoscale.propose import propose
from roost.core.autoscale.reconcile import Step, reconcile
from roost.core.consolidation.search import MoveSearch
from roost.core.model.states import InstanceState
from roost.core.plan.earmarks import PlannedLaunch
from roost.core.plan.planner import plan_cheapest
from roost.core.plan.problem import Planner
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Report
from roost.simulation.provider import VirtualProvider

PROPOSE_AGAIN_MS = 1000


class VirtualAutoscaler:
    """An autoscaler that takes a step only when it is called, and returns its report."""

    def __init__(
        self,
        state: State,
        provider: VirtualProvider,
        planner: Planner = plan_cheapest,
        search: MoveSearch | None = None,
    ) -> None:
        """With no `search`, the caller looks for moves itself."""
        self.state, self.provider, self._planner, self._search = state, provider, planner, search
        self.planned_launches: list[PlannedLaunch] = []
        # When to plan next. The planner names a time, and a caller sets 0 after an event.
        self.plan_at_ms: int | None = 0

    def plan(self, now_ms: int) -> Report:
        """Return a report, which has a proposal if it is time to plan and there is one to make."""
        proposal = None
        if self.plan_at_ms is not None and self.plan_at_ms <= now_ms:
            decision = propose(self.state, now_ms, self.planned_launches, self._planner)
            if self._search:
                decision = self._search.added_to(decision, self.state, now_ms)
            proposal, self.plan_at_ms, self.planned_launches = decision
            if proposal:
                self.plan_at_ms = now_ms + PROPOSE_AGAIN_MS
        return Report(autoscaler=AutoscalerReport(proposal=proposal))

    def reconcile(self, now_ms: int) -> Report:
        """Launch and terminate instances to match the log, and return a report of what it saw."""
        logged = {id: instance.state for id, instance in self.state.instances.live.items()}
        steps = reconcile(logged, self.provider.instances())
        found = [self._take(id, step, now_ms) for id, step in steps.items()]
        return Report(autoscaler=AutoscalerReport(observations=filter(None, found)))

    def _take(self, id: str, step: Step, now_ms: int) -> Observation | None:
        if step is Step.REPORT_GONE:
            return Observation(instance_id=id, gone=True)
        instance = self._latest(id)
        if instance is None or instance.state is InstanceState.STOPPING:
            self.provider.terminate(id)
            return Observation(instance_id=id, gone=True)
        if step is Step.LAUNCH and instance.state is InstanceState.LAUNCHING:
            self.provider.launch(id, instance.node_type, now_ms)
        return None

    def _latest(self, id: str) -> Instance | None:
        return self.state.instances.live.get(id)
