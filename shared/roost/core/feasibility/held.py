"""HELD_FOR_OTHER: whether only a hold keeps a line waiting, and whose."""

from functools import cached_property

from roost.core.fit.group_search import Placed
from roost.core.fit.index import FitIndex, mask_of, positions
from roost.core.model.memo import remembered
from roost.core.model.phrases import duration, listed, needs
from roost.core.model.reasons import Wording
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import DemandQueue
from roost.core.state.demands import Ask
from roost.core.state.nodes import Node
from roost.core.state.placement import open_nodes, search_on


class HeldForOther:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._present = forecast, forecast.present

    def applies_to(self, line: DemandQueue) -> bool:
        return bool(self._titles(line))

    def wording(self, line: DemandQueue) -> Wording:
        return Wording(
            f"{needs(line.ask)} The room for it is held for {listed(sorted(self._titles(line)))}.",
            "Wait for that work to end, or give this a higher priority.",
        )

    def _titles(self, line: DemandQueue) -> set[str]:
        """Of the demands whose holds alone keep it from fitting."""
        busy, ask = self._present.busy, line.ask
        if not (self._present.held or busy.allocations):
            return set()
        fitting = self._sieve.fitting_any(ask.shapes)
        titles = self._groups_that_hold(fitting) if isinstance(ask, Ask) else set()
        if not (busy.holder and fitting & self._held_for_busy and busy.binds(line.demands[0])):
            return titles
        if not isinstance(ask, Ask):
            nodes = [self._nodes[at] for at in positions(fitting)]
            if not isinstance(search_on(ask, nodes, [node.room for node in nodes]), Placed):
                return titles
        waited = duration(self._forecast.now_ms - busy.holder.waiting_since_ms)
        return titles | {f"{busy.holder.title}, which has waited for {waited}"}

    @remembered
    def _groups_that_hold(self, mask: int) -> set[str]:
        return {
            f"{hold.group.title}, whose other nodes are starting"
            for at in positions(mask)
            for hold in self._present.held.get(self._nodes[at].id, ())
        }

    @cached_property
    def _nodes(self) -> list[Node]:
        """Only a group can need nodes that nothing is held on."""
        state, present = self._forecast.state, self._present
        if all(isinstance(line.ask, Ask) for line in self._forecast.lines):
            return open_nodes(state, present.held.keys() | present.busy.allocations.keys())
        return open_nodes(state, state.nodes.live)

    @cached_property
    def _sieve(self) -> FitIndex:
        return self._forecast.sieve(node.room for node in self._nodes)

    @cached_property
    def _held_for_busy(self) -> int:
        return mask_of(node.id in self._present.busy.allocations for node in self._nodes)
