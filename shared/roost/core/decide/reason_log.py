"""Finds the reasons that differ from those in the log, and makes the events that record them.

This is the only place where a review asks for words. A fault in them is caught here, so that the
reason's code is still logged, and scheduling policy still acts.
"""

from operator import attrgetter

from roost.core.explain.explainer import Explainer
from roost.core.feasibility.evidence import ReasonsById, WaitReason
from roost.core.model.reasons import Outlook, Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Demand
from roost.internal.events_pb2 import Event, LoggedReason, ReasonChanged

NO_WORDS = Wording("Roost failed to put this reason into words. The GCS's log has the error.")

# The fields in which any change is worth an event.
_KEY_FIELDS = attrgetter("code", "outlook", "outside_queue", "task_name")


class ReasonLog:
    """Compares reasons with those in the log. Valid until the state next changes."""

    def __init__(self, state: State, now_ms: int) -> None:
        self._state, self._explainer = state, Explainer(state, now_ms)
        # The first exception that the words have raised.
        self.fault: Exception | None = None

    def changes(self, reasons: ReasonsById) -> list[Event]:
        """Return an event for each demand whose reasons have changed or gone."""
        events = []
        for id in [*reasons, *sorted(self._state.explained - reasons.keys())]:
            demand, current = self._state.demand(id), reasons.get(id, [])
            if demand and self._differs(demand, current):
                changed = ReasonChanged(id=id, reasons=map(self._logged, current))
                events.append(Event(reason_changed=changed))
        return events

    def _differs(self, demand: Demand, reasons: list[WaitReason]) -> bool:
        """True if the log needs these reasons in place of those that it has for the demand.

        Counts, holders and ages change all the time, so only a *never* is compared by its words.
        """
        if list(map(_KEY_FIELDS, reasons)) != list(map(_KEY_FIELDS, demand.reasons)):
            return True
        return any(
            reason.outlook is Outlook.NEVER and self._wording(reason) != (logged.detail, logged.fix)
            for reason, logged in zip(reasons, demand.reasons, strict=True)
        )

    def _logged(self, reason: WaitReason) -> LoggedReason:
        try:
            return self._explainer.explain(reason)
        except Exception as error:
            self.fault = self.fault or error
            return reason.logged(NO_WORDS)

    def _wording(self, reason: WaitReason) -> Wording:
        try:
            return self._explainer.wording(reason)
        except Exception as error:
            self.fault = self.fault or error
            return NO_WORDS
