"""The autoscaler's loops around the production planner, with its own fold of the log."""

from roost.core.autoscale.propose import propose
from roost.core.autoscale.reconcile import Step, reconcile
from roost.core.fold import apply_batch
from roost.core.model.causes import provider_says
from roost.core.model.states import InstanceState
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Report
from tests.virtual.provider import Refusal

PROPOSE_AGAIN_MS = 1000


class Autoscaler:
    """An autoscaler that takes a step only when it is called, and returns its report."""

    def __init__(self, log, state, provider):
        self.log, self.state, self.provider = log, state, provider
        self.planned_launches = []
        # Like the real one, it plans only after an event or at a time that the planner named.
        self.plan_at_ms = 0

    def follow(self):
        """Fold the batches that the log has gained."""
        for batch in self.log[self.state.sequence :]:
            apply_batch(self.state, batch)
            if not all(event.HasField("reason_changed") for event in batch.events):
                self.plan_at_ms = 0

    def plan(self, now_ms):
        """Return a report, which has a proposal if it is time to plan and there is one to make."""
        proposal = None
        if self.plan_at_ms is not None and self.plan_at_ms <= now_ms:
            proposal, self.plan_at_ms, self.planned_launches = propose(
                self.state, now_ms, self.planned_launches
            )
            if proposal:
                self.plan_at_ms = now_ms + PROPOSE_AGAIN_MS
        return Report(autoscaler=AutoscalerReport(proposal=proposal))

    def reconcile(self, now_ms):
        """Launch and terminate instances to match the log, and return a report of what it saw."""
        logged = {id: instance.state for id, instance in self.state.instances.live.items()}
        steps = reconcile(logged, self.provider.instances())
        found = [self._take(id, step, now_ms) for id, step in steps.items()]
        return Report(autoscaler=AutoscalerReport(observations=filter(None, found)))

    def _take(self, id, step, now_ms):
        if step is Step.REPORT_GONE:
            return Observation(instance_id=id, gone=True)
        if step is Step.REPORT_FAILED:
            return Observation(instance_id=id, failed=Cause(code=Cause.INSTANCE_EXITED))
        instance = self._latest(id)
        state = instance.state if instance else InstanceState.ENDED
        try:
            if step is Step.LAUNCH and state is InstanceState.LAUNCHING:
                self.provider.launch(id, instance.node_type, now_ms)
            elif state in (InstanceState.STOPPING, InstanceState.ENDED):
                self.provider.terminate(id)
                return Observation(instance_id=id, gone=True)
        except Refusal as error:
            kind = "failed" if state is InstanceState.LAUNCHING else "stop_failed"
            return Observation(instance_id=id, **{kind: provider_says(str(error))})
        return None

    def _latest(self, id):
        """Catch up with the log, and return the instance.

        Another autoscaler may have acted on batches that this one has yet to read.
        """
        self.follow()
        return self.state.instances.live.get(id)
