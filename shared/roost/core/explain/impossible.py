"""Words the three *never* reasons: NO_NODE_TYPE, MAX_WORKERS and SUSPENDED.

Where no node type can hold the demand, the fix proposes new ones, and plans again to check that
they would do. That is slow, so the words are cached on the verdict.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from roost.core.explain import keys
from roost.core.explain.asks import needs
from roost.core.explain.cause_words import cause_words
from roost.core.explain.departed import last_that_could
from roost.core.explain.near_misses import advice, gaps
from roost.core.feasibility.empty_cluster import EmptyClusterTrial, shapes_of
from roost.core.feasibility.evidence import ProvedImpossible
from roost.core.feasibility.spec_search import smallest_changes
from roost.core.fit.resources import FreeResources, copies, fill
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import NODE_ID_LABEL, Requirement, pinned_nodes
from roost.core.model.phrases import counted, listed, sentence
from roost.core.model.quantities import DEVICE_RESOURCES, MEMORY, ONE
from roost.core.model.reasons import Wording
from roost.core.model.shapes import Shape, Strategy
from roost.core.model.spec import NodeType
from roost.core.model.spec_changes import SpecChanges
from roost.core.plan.caps import empty_resources
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Floor, GroupAsk
from roost.core.state.verdicts import EmptyNode, Verdict

_MAX_NEW_TYPES = 4


def impossible(state: State, proof: ProvedImpossible) -> Wording:
    verdict = proof.verdict
    if verdict.wording is None:
        verdict.wording = _VerdictWords(state, proof.subject, verdict).wording()
    detail, fix = verdict.wording
    if lost := state.nodes.past.get(proof.lost_node_id):
        cause = cause_words(lost.cause)
        detail += f" It had a bundle on {lost.title}, which is gone: {cause}."
    return Wording(detail, fix)


class _VerdictWords:
    """Words the verdict on one lease, group or floor."""

    def __init__(self, state: State, subject: Ask | GroupAsk | Floor, verdict: Verdict) -> None:
        self._state, self._spec = state, state.spec
        self._subject, self._verdict = subject, verdict
        self._shapes = shapes_of(subject)
        self._distinct_shapes = list(dict.fromkeys(self._shapes))
        self._needs_one_node = (
            isinstance(subject, GroupAsk) and subject.strategy is Strategy.STRICT_PACK
        )
        self._trial = EmptyClusterTrial(state, subject, verdict.fixed_nodes)

    def wording(self) -> Wording:
        changes = self._verdict.changes
        if changes is None:
            problem, fix = self._no_node_type()
        else:
            problem = self._obstacles(changes)
            fix = f"in the cluster file, {listed(keys.steps(changes, self._spec))}"
        return Wording(f"{self._needs()} {problem}", sentence(fix))

    def _needs(self) -> str:
        if isinstance(self._subject, Floor):
            asked = listed([f"{count:,} x {shape}" for shape, count in self._subject.shapes])
            return f"It asks for {asked}."
        return needs(self._subject)

    def _obstacles(self, changes: SpecChanges) -> str:
        """Name the suspensions and caps that the changes would lift."""
        spec = self._spec
        parts = [f"node type {name} is suspended" for name in sorted(changes.resumed)]
        parts += [keys.type_cap(spec, name) for name in changes.type_caps]
        if changes.cluster_cap > spec.max_workers and spec.is_launcher:
            minimum = sum(bounds.minimum for bounds in spec.bounds.values())
            taken = f" (min_workers take {minimum})" if minimum else ""
            parts.append(f"the cluster's max_workers is {spec.max_workers}{taken}")
        if self._trial.is_misfit_certain():
            return f"It would not fit even an empty cluster, because {listed(parts)}."
        return f"The node types that the autoscaler picks for it fall short, as {listed(parts)}."

    def _no_node_type(self) -> tuple[str, str]:
        """Return the problem and the fix where no change of caps would help."""
        spec, knows_types = self._spec, self._state.knows_node_types
        types = [
            EmptyNode(each.name, empty_resources(each), spec.bounds[each.name].maximum > 0)
            for each in spec.node_types
            if each.name != spec.head_type or each.max_workers
        ]
        fixed = [node for equal in self._verdict.fixed_nodes for node in equal]
        nodes, shapes = types + fixed, self._distinct_shapes
        too_large = _held_by_none(shapes, nodes)
        nothing = "No node type" if knows_types else "No running node"
        if too_large:
            shape = too_large[0]
            subject = "it" if len(shapes) == 1 else f"the bundle {shape}"
            problem = f"{nothing} can hold {subject}: {gaps(shape, nodes)}."
            if departed := last_that_could(self._state, too_large):
                problem += f" {sentence(departed)}"
            fix = advice(shape, nodes)
        elif self._needs_one_node:
            problem = f"{nothing} can hold them together: {gaps(self._together(), nodes)}."
            fix = "use the PACK strategy" if self._fits_if_split() else ""
        else:
            rest = ", and no node type can take the rest" if knows_types else ""
            problem = f"That is more than fits on {listed([node.name for node in fixed])}{rest}."
            fix = ""
        if too_large or self._needs_one_node:
            problem += self._detected_memory(too_large[0] if too_large else self._together())
        if any(shape.named_nodes for shape in too_large or shapes):
            fix = f"name a node that is in the cluster and has room, or drop {NODE_ID_LABEL}"
            return problem, fix
        return problem, ", or ".join(filter(None, [fix, self._new_types(types)]))

    def _detected_memory(self, shape: Shape) -> str:
        """Say where the memory comes from of the types that state none and have too little."""
        needed = shape.amount(MEMORY)
        names = [each.name for each in self._spec.node_types if 0 < each.detected_memory < needed]
        if not names:
            return ""
        return f" The file states no memory for {listed(names)}, so that is as last detected."

    def _fits_if_split(self) -> bool:
        split = GroupAsk(tuple(self._shapes), Strategy.PACK)
        return EmptyClusterTrial(self._state, split, self._verdict.fixed_nodes).fits(self._spec)

    def _together(self) -> Shape:
        """Return one shape that is large enough for all the bundles at once."""
        total: dict[str, int] = {}
        for shape in self._shapes:
            for name, units in shape.amounts:
                total[name] = total.get(name, 0) + units
        for name in DEVICE_RESOURCES.intersection(total):
            total[name] = _devices_for(name, [shape.amount(name) for shape in self._shapes]) * ONE
        selector = {requirement for shape in self._shapes for requirement in shape.selector}
        return Shape(tuple(sorted(total.items())), tuple(sorted(selector)))

    def _new_types(self, types: Sequence[EmptyNode]) -> str:
        """Return the fix that adds node types beside `types`, or says that none would help."""
        shapes = [self._together()] if self._needs_one_node else self._distinct_shapes
        missing = _held_by_none(shapes, types) or shapes
        if len(missing) > _MAX_NEW_TYPES:
            return f"add node types that hold {listed([str(shape) for shape in missing])}"
        try:
            added = [_type_for(f"<new {index}>", shape) for index, shape in enumerate(missing)]
        except InvalidInput as error:
            return f"ask for less ({error})"
        spec = replace(self._spec, node_types=(*self._spec.node_types, *added))
        changes = smallest_changes(spec, self._trial.fits, self._trial.most_nodes)
        if changes is None:
            if any(shape.selector for shape in shapes):
                return "change the request, as no node could meet all of its selectors"
            return "ask for less, as no cluster could be large enough"
        if not types and not self._spec.max_workers:
            nodes = counted(sum(changes.type_caps.values()), "node")
            return f"join {nodes} that can hold {listed([str(shape) for shape in missing])}"
        other_caps, key, steps = dict(changes.type_caps), keys.size_key(spec), []
        for node_type, shape in zip(added, missing, strict=True):
            if node_type.name in other_caps:
                cap = other_caps.pop(node_type.name)
                steps.append(f"add a node type that holds {shape} ({key} {cap})")
        return listed(steps + keys.steps(changes._replace(type_caps=other_caps), spec))


def _held_by_none(shapes: Sequence[Shape], nodes: Sequence[EmptyNode]) -> list[Shape]:
    return [shape for shape in shapes if not any(copies(node.resources, shape) for node in nodes)]


def _devices_for(name: str, amounts: Sequence[int]) -> int:
    """Return how many devices some amounts take, when the largest are placed first."""
    at_most = sum(-(-units // ONE) for units in amounts)  # Each is rounded up to whole devices.
    free = FreeResources.of({name: at_most * ONE}, {})
    for units, count in sorted(Counter(filter(None, amounts)).items(), reverse=True):
        fill(free, Shape(((name, units),)), count)
    return sum(left < ONE for left in free.devices[name].values())


def _type_for(name: str, shape: Shape) -> NodeType:
    """Return the smallest node type that holds a shape, by its first choice that names no node."""
    selector, labels = [each for each in shape.selector if isinstance(each, Requirement)], {}
    if any_of := shape.any_of:
        selector += next((each for each in any_of.sufficient if not pinned_nodes(each)), ())
    for wanted in selector:
        same_key = [other for other in selector if other.key == wanted.key]
        for value in wanted.values or ("any",):
            if all(other.matches({wanted.key: value}) for other in same_key):
                labels[wanted.key] = value
    return NodeType(name, dict(shape.amounts), labels)
