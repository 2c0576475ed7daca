"""The virtual autoscaler with its own fold of the log, and a provider that may fail."""

from roost.core.autoscale.reconcile import Step
from roost.core.consolidation.search import MoveSearch
from roost.core.fold import apply_batch
from roost.core.model.causes import provider_says
from roost.core.model.states import InstanceState
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import Observation
from roost.simulation.autoscaler import VirtualAutoscaler
from tests.virtual.provider import Refusal


class Autoscaler(VirtualAutoscaler):
    """An autoscaler that may lag behind the log. Like the real one, it plans after an event."""

    def __init__(self, log, state, provider):
        super().__init__(state, provider, search=MoveSearch())
        self.log = log

    def follow(self):
        """Fold the batches that the log has gained."""
        for batch in self.log[self.state.sequence :]:
            apply_batch(self.state, batch)
            if not all(event.HasField("reason_changed") for event in batch.events):
                self.plan_at_ms = 0

    def _take(self, id, step, now_ms):
        if step is Step.REPORT_FAILED:
            return Observation(instance_id=id, failed=Cause(code=Cause.INSTANCE_EXITED))
        try:
            return super()._take(id, step, now_ms)
        except Refusal as error:
            instance = self.state.instances.live.get(id)
            launching = instance and instance.state is InstanceState.LAUNCHING
            kind = "failed" if launching else "stop_failed"
            return Observation(instance_id=id, **{kind: provider_says(str(error))})

    def _latest(self, id):
        """Catch up with the log, and return the instance.

        Another autoscaler may have acted on batches that this one has yet to read.
        """
        self.follow()
        return super()._latest(id)
