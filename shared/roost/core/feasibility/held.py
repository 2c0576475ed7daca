"""Finds the demand that waits only because free resources are kept for others (HELD_FOR_OTHER).

Resources are kept in three ways: a node is earmarked for a group whose other nodes are starting, a
demand that other work has passed for too long has a hold, or victims leave for a demand.
"""

from functools import cached_property

from roost.core.feasibility.evidence import HeldForOthers
from roost.core.fit.group_search import Placed
from roost.core.fit.index import FitIndex, mask_of, positions
from roost.core.model.memo import memoized
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import DemandQueue
from roost.core.state.demands import Ask, Demand, Group
from roost.core.state.nodes import Node
from roost.core.state.placement import open_nodes, search_on


class HeldCheck:
    """Checks the demand queues of one forecast. Its bitmasks are over `_nodes`."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._inputs = forecast, forecast.inputs

    def on_queue(self, queue: DemandQueue) -> HeldForOthers | None:
        """Return the demands whose earmarks or hold alone keep a queue from fitting, if any do."""
        held = self._inputs.held
        if not (self._inputs.earmarked or held.allocations or held.nominated):
            return None
        fitting = self._fit_index.fitting_any(queue.ask.shapes)
        groups = self._groups_earmarked_on(fitting) if isinstance(queue.ask, Ask) else []
        claimant = self._claimant_in_the_way(queue, fitting)
        is_nominated = bool(claimant and claimant.id in self._forecast.state.nominations)
        found = HeldForOthers(queue.ask, groups, claimant, is_nominated)
        return found if groups or claimant else None

    def _claimant_in_the_way(self, queue: DemandQueue, fitting: int) -> Demand | None:
        held, ask = self._inputs.held, queue.ask
        claimant = held.claimant
        if not (claimant and fitting & self._held_nodes and held.binds(queue.demands[0])):
            on_fitting = (self._nodes[at].id for at in positions(fitting & self._nominated_nodes))
            ids = (id for node_id in on_fitting for id, _ in held.nominated[node_id])
            claimant = self._forecast.state.demand(next(ids, ""))
        if claimant is None:
            return None
        if not isinstance(ask, Ask):
            nodes = [self._nodes[at] for at in positions(fitting)]
            if not isinstance(search_on(ask, nodes, [node.resources for node in nodes]), Placed):
                return None
        return claimant

    @memoized
    def _groups_earmarked_on(self, mask: int) -> list[Group]:
        by_id = {
            earmarked.group.id: earmarked.group
            for at in positions(mask)
            for earmarked in self._inputs.earmarked.get(self._nodes[at].id, ())
        }
        return list(by_id.values())

    @cached_property
    def _nodes(self) -> list[Node]:
        """The nodes on which something is kept. If a group waits, all: it may need others too."""
        state, inputs = self._forecast.state, self._inputs
        if all(isinstance(queue.ask, Ask) for queue in self._forecast.queues):
            held = inputs.held
            return open_nodes(state, {*inputs.earmarked, *held.allocations, *held.nominated})
        return open_nodes(state, state.nodes.live)

    @cached_property
    def _fit_index(self) -> FitIndex:
        return self._forecast.fit_index(node.resources for node in self._nodes)

    @cached_property
    def _held_nodes(self) -> int:
        return mask_of(node.id in self._inputs.held.allocations for node in self._nodes)

    @cached_property
    def _nominated_nodes(self) -> int:
        return mask_of(node.id in self._inputs.held.nominated for node in self._nodes)
