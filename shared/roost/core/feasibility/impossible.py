"""The three *never* reasons: demand that would not fit an empty cluster grown to its caps."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from roost.core.explain import keys
from roost.core.explain.departed import last_that_could
from roost.core.explain.near_misses import EmptyNode, advice, gaps
from roost.core.explain.remedies import Changes, smallest_changes
from roost.core.fit.index import ids_in
from roost.core.fit.resources import FreeResources, copies, fill
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.phrases import counted, listed, needs, sentence
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.reasons import ReasonCode, Wording
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.plan.caps import Headroom, empty_room
from roost.core.plan.device_nodes import DeviceNodeRule
from roost.core.plan.forecast import floor_wants, minimum_lots
from roost.core.plan.packing import plan_greedily
from roost.core.plan.problem import Origin, Plan, PlannedNodes, Problem, Request
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Floor, Group, GroupAsk
from roost.core.state.nodes import Node

Verdict = tuple[ReasonCode, Wording]

_MAX_NEW_TYPES = 4


class ImpossibilityCheck:
    """Gives verdicts, each None unless it is proved. Good until the state next changes."""

    def __init__(self, state: State) -> None:
        self.state = state

    def on_ask(self, ask: Ask | GroupAsk) -> Verdict | None:
        # Workers come and go without clearing the verdicts, so one about a named node is not kept.
        if _named_nodes(ask.shapes):
            return None if self._fits_its_node(ask) else self._case_of(ask).verdict()
        if ask not in self.state.impossible:
            self.state.impossible[ask] = self._case_of(ask).verdict()
        return self.state.impossible[ask]

    def is_possible(self, ask: Ask | GroupAsk) -> bool:
        """The same without a remedy, which takes many plans to find."""
        return self._case_of(ask).may_fit()

    def on_whole_group(self, group: Group) -> Verdict | None:
        """For a half-placed group: whether it could not be placed even if it let go of all."""
        verdict = self._case_of(GroupAsk(group.bundles, group.strategy)).verdict()
        if verdict is None:
            return None
        code, (detail, fix) = verdict
        if lost := self.state.nodes.past.get(group.lost_node_id):
            detail += f" It had a bundle on {lost.title}, which is gone: {lost.detail}."
        return code, Wording(detail, fix)

    def on_floor(self, floor: Floor) -> Verdict | None:
        shapes, verdicts = [shape for shape, _ in floor.shapes], self.state.impossible
        if floor.id not in verdicts or _named_nodes(shapes):
            asked = listed([f"{count:,} x {shape}" for shape, count in floor.shapes])
            case = _Case(self, floor_wants(floor.shapes), shapes, f"It asks for {asked}.")
            verdicts[floor.id] = case.verdict()
        return verdicts[floor.id]

    def fixed_nodes(self, shapes: Sequence[Shape]) -> list[list[EmptyNode]]:
        """The nodes that no launch could replace, with those that are equal to the shapes together.

        They are the head, those joined by hand, and those that the shapes are pinned to.
        """
        if not (by_id := ids_in(shapes)):
            return self._without_instances
        nodes, pinned = self.state.nodes.live, _named_nodes(shapes)
        fixed = (n for n in nodes.values() if not n.info.instance_id or n.id in pinned)
        return self._offers(list(fixed), by_id)

    @cached_property
    def _without_instances(self) -> list[list[EmptyNode]]:
        return self._offers([n for n in self.state.nodes.live.values() if not n.info.instance_id])

    def _offers(self, nodes: list[Node], apart: Collection[str] = ()) -> list[list[EmptyNode]]:
        equal: dict[str, list[EmptyNode]] = {}
        for node in nodes:
            key = node.id if node.id in apart else node.signature
            equal.setdefault(key, []).append(EmptyNode(node.title, node.empty))
        offers, spec = list(equal.values()), self.state.spec
        if not any(node.info.head for node in nodes):
            offers.append([EmptyNode("the head", empty_room(spec.types[spec.head_type]))])
        return offers

    def _fits_its_node(self, ask: Ask | GroupAsk) -> bool:
        nodes = map(self.state.nodes.live.get, _named_nodes(ask.shapes))
        return isinstance(ask, Ask) and any(n and copies(n.empty, ask.place) for n in nodes)

    def _case_of(self, ask: Ask | GroupAsk) -> "_Case":
        if isinstance(ask, Ask):
            return _Case(self, [Request(ask, 1)], ask.shapes, needs(ask))
        return _Case(
            self, [Request(ask._replace(kept=()), 1)], ask.shapes, needs(ask), ask.strategy
        )


def _named_nodes(shapes: Sequence[Shape]) -> set[str]:
    return {id for shape in shapes if shape.selector for id in shape.named_nodes}


class _Case:
    def __init__(
        self,
        judge: ImpossibilityCheck,
        wants: list[Request],
        shapes: Sequence[Shape],
        needs: str,
        strategy: Strategy = Strategy.PACK,
    ) -> None:
        self.state, self.spec = judge.state, judge.state.spec
        self.wants, self.shapes = wants, shapes
        self.needs, self.strategy = needs, strategy
        self.most_nodes = max(len(shapes), sum(want.times for want in wants))
        self.is_floor = sum(want.times for want in wants) > 1
        self.fixed = judge.fixed_nodes(shapes)

    def may_fit(self) -> bool:
        return self._fits(self.spec, in_doubt=True)

    def verdict(self) -> Verdict | None:
        if self.may_fit():
            return None
        changes = smallest_changes(self.spec, self._fits, self.most_nodes)
        if changes is None:
            return ReasonCode.NO_NODE_TYPE, self._no_node_type()
        fix = sentence(f"in the cluster file, {listed(changes.steps(self.spec))}")
        code = ReasonCode.MAX_WORKERS if changes.raises_a_cap(self.spec) else ReasonCode.SUSPENDED
        return code, Wording(f"{self.needs} {self._obstacles(changes)}", fix)

    def _fits(self, spec: ClusterSpec, in_doubt: bool = False) -> bool:
        plan = self._plan(spec, self.wants)
        return not any(plan.unseated) or (in_doubt and bool(plan.gave_up))

    def _plan(self, spec: ClusterSpec, wants: list[Request]) -> Plan:
        return plan_greedily(self._problem(spec, wants))

    def _problem(self, spec: ClusterSpec, wants: list[Request]) -> Problem:
        headroom = Headroom(spec)
        lots = [
            PlannedNodes(Origin.RUNNING, "", equal[0].room, nodes=len(equal))
            for equal in self.fixed
        ]
        lots += minimum_lots(headroom, spec.node_types)
        # One lease or group gets devices if nothing else could hold it, but a floor does not.
        thrift = DeviceNodeRule(self.state, spec, spec.node_types) if self.is_floor else None
        return Problem(lots, headroom.stock(spec.node_types), wants, thrift=thrift)

    def _is_proved(self) -> bool:
        """One lease or group is searched for in full. Of a floor's many, greed may leave some."""
        if not self.is_floor:
            return True
        problem = self._problem(self.spec, self.wants)
        return any(_most_copies(problem, ask.shapes[0]) < times for ask, times in self.wants)

    def _obstacles(self, changes: Changes) -> str:
        spec = self.spec
        parts = [f"node type {name} is suspended" for name in sorted(changes.resumed)]
        parts += [keys.type_cap(spec, name) for name in changes.type_caps]
        if changes.cluster_cap > spec.max_workers and keys.is_launcher(spec):
            minimum = sum(bounds.minimum for bounds in spec.bounds.values())
            taken = f" (min_workers take {minimum})" if minimum else ""
            parts.append(f"the cluster's max_workers is {spec.max_workers}{taken}")
        if self._is_proved():
            return f"It would not fit even an empty cluster, because {listed(parts)}."
        return f"The node types that the autoscaler picks for it fall short, as {listed(parts)}."

    def _no_node_type(self) -> Wording:
        types = [t for t in self.spec.node_types if t.name != self.spec.head_type or t.max_workers]
        offers = [
            EmptyNode(t.name, empty_room(t), self.spec.bounds[t.name].maximum > 0) for t in types
        ]
        fixed = [offer for equal in self.fixed for offer in equal]
        offers += fixed
        shapes = list(dict.fromkeys(self.shapes))
        too_large = [s for s in shapes if not any(copies(offer.room, s) for offer in offers)]
        nothing = "No node type" if self.state.knows_node_types else "No running node"
        if too_large:
            shape, fix = too_large[0], advice(too_large[0], offers)
            subject = "it" if len(shapes) == 1 else f"the bundle {shape}"
            problem = f"{nothing} can hold {subject}: {gaps(shape, offers)}."
            if departed := last_that_could(self.state, too_large):
                problem += f" {sentence(departed)}"
        elif self.strategy is Strategy.STRICT_PACK:
            fix = "use the PACK strategy" if self._fits_if_split() else ""
            problem = f"{nothing} can hold them together: {gaps(self._together(), offers)}."
        else:
            fix, some = "", listed([offer.name for offer in fixed])
            rest = ", and no node type can take the rest" * self.state.knows_node_types
            problem = f"That is more than fits on {some}{rest}."
        if _named_nodes(too_large or shapes):
            other = f"name a node that is in the cluster and has room, or drop {NODE_ID_LABEL}"
            return Wording(f"{self.needs} {problem}", sentence(other))
        options = list(filter(None, [fix, self._new_types(offers[: len(types)])]))
        return Wording(f"{self.needs} {problem}", sentence(", or ".join(options)))

    def _fits_if_split(self) -> bool:
        split = Request(GroupAsk(tuple(self.shapes), Strategy.PACK), 1)
        return not any(self._plan(self.spec, [split]).unseated)

    def _together(self) -> Shape:
        """One shape with room for all the bundles at once."""
        total: dict[str, int] = {}
        for shape in self.shapes:
            for name, units in shape.amounts:
                total[name] = total.get(name, 0) + units
        for name in DEVICE_RESOURCES.intersection(total):
            total[name] = _devices_for(name, [shape.amount(name) for shape in self.shapes]) * ONE
        selector = {requirement for shape in self.shapes for requirement in shape.selector}
        return Shape(tuple(sorted(total.items())), tuple(sorted(selector)))

    def _new_types(self, types: Sequence[EmptyNode]) -> str:
        shapes = list(dict.fromkeys(self.shapes))
        if self.strategy is Strategy.STRICT_PACK:
            shapes = [self._together()]
        missing = [s for s in shapes if not any(copies(offer.room, s) for offer in types)] or shapes
        if len(missing) > _MAX_NEW_TYPES:
            return f"add node types that hold {listed([str(shape) for shape in missing])}"
        try:
            added = [_type_for(f"<new {index}>", shape) for index, shape in enumerate(missing)]
        except InvalidInput as error:
            return f"ask for less ({error})"
        spec = replace(self.spec, node_types=(*self.spec.node_types, *added))
        changes = smallest_changes(spec, self._fits, self.most_nodes)
        if changes is None:
            if any(shape.selector for shape in shapes):
                return "change the request, as no node could meet all of its selectors"
            return "ask for less, as no cluster could be large enough"
        if not types and not self.spec.max_workers:
            nodes = counted(sum(changes.type_caps.values()), "node")
            return f"join {nodes} that can hold {listed([str(shape) for shape in missing])}"
        caps, key = dict(changes.type_caps), keys.size_key(spec)
        steps = [
            f"add a node type that holds {shape} ({key} {caps.pop(node_type.name)})"
            for node_type, shape in zip(added, missing, strict=True)
            if node_type.name in caps
        ]
        return listed(steps + changes._replace(type_caps=caps).steps(spec))


def _most_copies(problem: Problem, shape: Shape) -> int:
    """No purchase holds more, whatever it costs and whichever devices it leaves unused."""
    total = sum(copies(lot.room, shape) * lot.nodes for lot in problem.lots)
    places = problem.stock.nodes
    for supply in sorted(problem.stock.supplies, key=lambda each: -copies(each.room, shape)):
        nodes = min(supply.replicas * supply.hosts, places)
        total, places = total + copies(supply.room, shape) * nodes, places - nodes
    return total


def _devices_for(name: str, amounts: Sequence[int]) -> int:
    """How many devices some amounts take, when the largest are placed first."""
    devices = sum(-(-units // ONE) for units in amounts)
    room = FreeResources.of({name: devices * ONE}, {})
    for units, count in sorted(Counter(filter(None, amounts)).items(), reverse=True):
        fill(room, Shape(((name, units),)), count)
    return sum(free < ONE for free in room.devices[name].values())


def _type_for(name: str, shape: Shape) -> NodeType:
    """The least node type that holds a shape."""
    labels = {}
    for wanted in shape.selector:
        same_key = [other for other in shape.selector if other.key == wanted.key]
        for value in wanted.values:
            if all(other.matches({wanted.key: value}) for other in same_key):
                labels[wanted.key] = value
    return NodeType(name, dict(shape.amounts), labels)
