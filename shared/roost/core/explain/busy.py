"""Words BUSY and HELD_FOR_OTHER: who has the nodes that a demand needs, and what stops growth."""

from collections import Counter
from functools import cached_property

from roost.core.explain import keys
from roost.core.explain.asks import needs, without_a_launch
from roost.core.explain.holders import Holders, largest_share, tally
from roost.core.feasibility.evidence import HeldForOthers
from roost.core.fit.index import FitIndex, mask_of, masks_by, positions
from roost.core.fit.resources import copies, left_under_limit
from roost.core.model.memo import memoized
from roost.core.model.phrases import counted, duration, listed, sentence
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.model.reasons import Wording
from roost.core.model.shapes import Shape
from roost.core.model.spec import NodeType
from roost.core.model.spec_changes import SpecChanges
from roost.core.plan.caps import empty_resources
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import DemandQueue, Origin
from roost.core.state.demands import Ask, GroupAsk


def being_freed(ask: Ask | GroupAsk) -> Wording:
    """Word BUSY where the leases in the way have been revoked, and will soon be gone."""
    return Wording(
        f"{needs(ask)} The work that holds it has been told to end.",
        "Wait for its processes to exit.",
    )


def held_for_others(held: HeldForOthers, now_ms: int) -> Wording:
    titles = {f"{group.title}, whose other nodes are starting" for group in held.groups}
    if held.claimant:
        waited = duration(now_ms - held.claimant.waiting_since_ms)
        titles.add(f"{held.claimant.title}, which has waited for {waited}")
    other_fix = "" if held.is_nominated else ", or give this a higher priority"
    return Wording(
        f"{needs(held.ask)} The room for it is held for {listed(sorted(titles))}.",
        f"Wait for that work to end{other_fix}.",
    )


class BusyWords:
    """Words BUSY for the demand queues of one forecast.

    Queues that suit the same nodes share most of their words. So sets of nodes, of planned nodes
    and of node types are bitmasks, by which the parts are cached.
    """

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._state = forecast, forecast.state
        self._holders = Holders(self._state)

    @memoized
    def wording(self, index: int) -> Wording:
        """Word BUSY for the demand queue at this index of the forecast."""
        state, queue = self._state, self._forecast.queues[index]
        ask, shapes = queue.ask, set(queue.ask.shapes)
        at_limit = self._at_limit(ask.shapes[0])
        taken = at_limit or self._taken_by(shapes)
        detail = [needs(ask), taken, self._share(shapes), self._held_for(queue)]
        fix = "allow more of it on a node" if at_limit else "wait for that work to end"
        if changes := self._raised_caps(index):
            suitable, avoided = self._empty_types.fitting_any(shapes), self._avoided(ask)
            detail.append(self._caps_reached(suitable & ~avoided, changes))
            detail.append(self._not_bought(suitable & avoided))
            fix += f", or {listed(keys.steps(changes, state.spec))}"
        else:
            if state.knows_node_types:
                detail.append("No node type can add room for it.")
            fix += f", or {without_a_launch(ask)}"
        return Wording(" ".join(filter(None, detail)), sentence(fix))

    def _at_limit(self, shape: Shape) -> str:
        """Say how many nodes would have room for a shape but for its limit, if any would."""
        if not shape.per_node:
            return ""
        unlimited, planned = shape._replace(per_node=0), self._forecast.now.plan.planned_nodes
        full = (each for each in planned if not left_under_limit(each.resources, shape))
        if not (nodes := sum(each.nodes for each in full if copies(each.resources, unlimited))):
            return ""
        return f"Only that limit keeps it off {counted(nodes, 'node')}."

    def _taken_by(self, shapes: set[Shape]) -> str:
        """Say who uses, or is about to use, the nodes that could hold one of these shapes."""
        resources = frozenset(name for shape in shapes for name, _ in shape.amounts)
        if holders := self._holders.on(self._empty_nodes.fitting_any(shapes), resources):
            return f"The nodes that could hold it are in use by {holders}."
        if holders := self._work_planned_on(self._empty_planned.fitting_any(shapes)):
            return f"The nodes that could hold it go to {holders}."
        if holders := self._holders.on(self._workers, None):
            return f"The cluster's places are taken by nodes in use by {holders}."
        return "The cluster's places are taken by nodes for other work."

    @memoized
    def _work_planned_on(self, mask: int) -> str:
        planned, counts = self._forecast.now.plan.planned_nodes, Counter[str]()
        for each in (planned[at] for at in positions(mask)):
            for assignment in each.assignments:
                title = (
                    self._forecast.queues[assignment.request_index].demands[assignment.copy].title
                )
                counts[title] += assignment.leases * each.nodes
                # A group has no leases, and counts once on however many nodes it is.
                counts[title] = max(counts[title], 1)
        return tally(counts)

    def _share(self, shapes: set[Shape]) -> str:
        """Name the largest free share of a device, if the shapes need a larger one."""
        shares = frozenset(a for shape in shapes for a in shape.amounts if a[0] in DEVICE_RESOURCES)
        if not shares:
            return ""
        return self._largest_share_on(self._empty_planned.fitting_any(shapes), shares)

    @memoized
    def _largest_share_on(self, mask: int, shares: frozenset[tuple[str, int]]) -> str:
        planned = self._forecast.now.plan.planned_nodes
        return largest_share(
            [Shape(tuple(shares))], [planned[at].resources for at in positions(mask)]
        )

    def _held_for(self, queue: DemandQueue) -> str:
        """Say which nodes are held, if a demand of this queue has the hold."""
        busy = self._forecast.inputs.held
        if not (
            busy.claimant and busy.allocations and any(d is busy.claimant for d in queue.demands)
        ):
            return ""
        titles = [self._state.nodes.live[id].title for id in busy.allocations]
        claimant = "it" if len(queue.demands) == 1 else busy.claimant.title
        return f"What frees on {listed(titles)} is held for {claimant}."

    def _avoided(self, ask: Ask | GroupAsk) -> int:
        """Bitmask of the usable types whose devices are not bought for the ask."""
        names = self._forecast.device_rule.avoids(ask)
        return mask_of(each.name in names for each in self._usable_types) if names else 0

    def _not_bought(self, mask: int) -> str:
        """Say that these types could be launched, but would waste their devices."""
        types = (self._usable_types[at].name for at in positions(mask))
        if not (names := list(filter(self._forecast.now.headroom.may_launch, types))):
            return ""
        return f"No {listed(names)} node is launched for it, as it would leave the devices unused."

    def _raised_caps(self, index: int) -> SpecChanges | None:
        """Return the caps under which this queue and all ahead of it fit, if any would do."""
        if self._forecast.uncapped.plan.unassigned[index]:
            return None
        spec, existing = self._state.spec, self._forecast.after_back_off.headroom.existing
        more = {name: spec.types[name].whole_replicas(n) for name, n in self._bought[index].items()}
        totals = {name: existing[name] + nodes for name, nodes in more.items()}
        caps = {name: nodes for name, nodes in totals.items() if nodes > spec.bounds[name].maximum}
        cluster_cap = spec.max_workers + max(sum(more.values()) - self._nodes_left, 0)
        changes = SpecChanges(frozenset(), caps, cluster_cap)
        return changes if changes.raises_a_cap(spec) else None

    def _caps_reached(self, suitable: int, changes: SpecChanges) -> str:
        """Name the caps that stop the next launch, or else those that allow too few."""
        spec = self._state.spec
        if not spec.autoscaling:
            return "Autoscaling is off."
        if stopping := self._caps_that_stop(suitable):
            full, cluster_is_full = stopping
        else:
            full, cluster_is_full = list(changes.type_caps), changes.cluster_cap > spec.max_workers
        caps = [keys.type_cap(spec, name) for name in full]
        if cluster_is_full and (spec.is_launcher or not caps):
            caps.append(f"the cluster's max_workers is {spec.max_workers}")
        return f"The cluster cannot grow enough, because {listed(caps)}."

    @memoized
    def _caps_that_stop(self, mask: int) -> tuple[list[str], bool] | None:
        """Return the full types, and whether the cluster is full. None if a type may launch."""
        headroom = self._forecast.after_back_off.headroom
        suitable = [self._usable_types[at] for at in positions(mask)]
        if not suitable or any(headroom.may_launch(t.name) for t in suitable):
            return None
        full = [t.name for t in suitable if not headroom.replicas_left(t.name)]
        return full, any(self._nodes_left < t.hosts for t in suitable)

    @cached_property
    def _bought(self) -> list[dict[str, int]]:
        """The new nodes, by type, that each queue and those ahead of it get with no caps."""
        bought: list[dict[str, int]] = [{} for _ in self._forecast.queues]
        for each in self._forecast.uncapped.plan.planned_nodes:
            if each.assignments and each.origin is Origin.NEW:
                by_type = bought[each.assignments[0].request_index]
                by_type[each.node_type] = by_type.get(each.node_type, 0) + each.nodes
        so_far = Counter[str]()
        for index, by_type in enumerate(bought):
            so_far.update(by_type)
            bought[index] = dict(so_far)
        return bought

    @cached_property
    def _nodes_left(self) -> int:
        return self._forecast.after_back_off.headroom.nodes_left()

    @cached_property
    def _workers(self) -> int:
        return mask_of(bool(node.info.instance_id) for node in self._holders.nodes)

    @cached_property
    def _usable_types(self) -> list[NodeType]:
        spec = self._state.spec
        return [each for each in spec.node_types if spec.bounds[each.name].maximum]

    @cached_property
    def _empty_types(self) -> FitIndex:
        return self._forecast.fit_index(map(empty_resources, self._usable_types))

    @cached_property
    def _empty_nodes(self) -> FitIndex:
        empty = (node.empty for node in self._holders.nodes)
        return self._forecast.fit_index(empty, self._holders.by_signature.values())

    @cached_property
    def _empty_planned(self) -> FitIndex:
        planned, nodes = self._forecast.now.plan.planned_nodes, self._state.nodes.live
        equal = masks_by(nodes[x.id].signature if x.id in nodes else x.node_type for x in planned)
        return self._forecast.fit_index(
            map(self._forecast.total_resources, planned), equal.values()
        )
