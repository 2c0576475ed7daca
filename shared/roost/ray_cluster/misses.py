"""In words: what Ray has missed, and what its user can do about it."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

from roost.core.explain.asks import needs
from roost.core.explain.holders import largest_share
from roost.core.fit.group_search import Placed
from roost.core.fit.resources import FreeResources, copies
from roost.core.model.labels import NODE_ID_LABEL
from roost.core.model.phrases import listed
from roost.core.model.quantities import BYTE_RESOURCES, DEVICE_RESOURCES, to_number
from roost.core.model.reasons import Wording
from roost.core.model.spec import ClusterSpec, Dialect
from roost.core.state.cluster import State
from roost.core.state.demands import Ask, Demand, Group, GroupAsk
from roost.core.state.nodes import Node
from roost.core.state.placement import open_nodes, search_on
from roost.ray_cluster.entries import RayPlacement

AUTOSCALER_LOG = "monitor.log on the head (on KubeRay, the autoscaler container's log)"
MISCOUNT = (
    "Ray's autoscaler adds up what is free on a node's devices, so it thinks that this fits, and "
    "launches nothing."
)
_MAX_SPELT_OUT = 16
_MINIMUM_KEYS = {
    Dialect.LAUNCHER: "min_workers",
    Dialect.KUBERAY: "minReplicas",
    Dialect.LEGACY_HELM: "minWorkers",
}


def missed_lease(state: State, ask: Ask, spots: Sequence[RayPlacement]) -> Wording:
    free = f"{needs(ask)} That is free on {nodes_of(spots)}, and Ray has not started it there."
    if misleading := _misleading_nodes(state, ask, spots):
        return Wording(
            f"{free} Ray goes by sums, so it holds it for {listed([n.title for n in misleading])}. "
            + largest_share(ask.shapes, [node.room for node in misleading]),
            _avoid(misleading),
        )
    return Wording(
        f"{free} Ray does not report a scheduling strategy, or an argument that it is still "
        "fetching, and either would explain this.",
        "Drop any scheduling_strategy that ties it to other nodes; if it has none, see raylet.out "
        "on that node.",
    )


def missed_group(group: Group, ask: GroupAsk, spots: Sequence[RayPlacement]) -> Wording:
    steps = list(filter(None, [_pins(group, spots), _order(spots)]))
    how = f"with {', and '.join(steps)}" if steps else "as it is"
    return Wording(
        f"{needs(ask)} It fits the running nodes now, and Ray's placement has missed it: "
        "Ray tries one greedy order, and does not go back on a choice.",
        f"Remove the group and create it again {how}.",
    )


def _pins(group: Group, spots: Sequence[RayPlacement]) -> str:
    if len({spot.node_id for spot in spots}) == 1 and len(spots) == len(group.bundles):
        return ""
    if len(spots) < len(group.bundles) or len(spots) > _MAX_SPELT_OUT:
        return f"a bundle_label_selector that gives each bundle its node's {NODE_ID_LABEL}"
    pins = [{NODE_ID_LABEL: spot.node_id} for spot in spots]
    return f"bundle_label_selector={json.dumps(pins)}"


def _order(spots: Sequence[RayPlacement]) -> str:
    """Ray gives each share the fullest device that has room, so they must come device by device."""
    devices = Counter((spot.node_id, *share[:2]) for spot in spots for share in spot.shares)
    if max(devices.values(), default=0) < 2:
        return ""
    ordered = sorted(spots, key=lambda s: (s.node_id, [(r, d, -units) for r, d, units in s.shares]))
    if ordered == list(spots):
        return ""
    if len(spots) > _MAX_SPELT_OUT or len({spot.node_id for spot in spots}) > 1:
        return "the bundles (and their selectors) listed device by device, as below"
    bundles = [{name: _plain(units) for name, units in spot.shape.amounts} for spot in ordered]
    return f"the bundles in this order: {json.dumps(bundles)}"


def nodes_of(spots: Sequence[RayPlacement]) -> str:
    return listed(list(dict.fromkeys(spot.node for spot in spots)))


def fits_by_sums(state: State, demand: Demand) -> bool:
    """As Ray's autoscaler sees it, which adds up a node's devices. For what does not truly fit."""
    if not any(name in DEVICE_RESOURCES for s in demand.ask.shapes for name, _ in s.amounts):
        return False
    ask, nodes = demand.ask, open_nodes(state, state.nodes.live)
    shapes = tuple(shape._replace(amounts=_as_sums(shape.amounts)) for shape in ask.shapes)
    ask = ask._replace(bundles=shapes) if isinstance(ask, GroupAsk) else Ask(shapes[0], shapes[0])
    return isinstance(search_on(ask, nodes, list(map(_summed_room, nodes))), Placed)


def _misleading_nodes(
    state: State, ask: Ask | GroupAsk, but: Sequence[RayPlacement] = ()
) -> list[Node]:
    """Those whose sums would hold a lease, and whose devices do not."""
    if isinstance(ask, GroupAsk) or ask.bundle:
        return []
    summed, taken = (
        ask.place._replace(amounts=_as_sums(ask.place.amounts)),
        {s.node_id for s in but},
    )
    return [
        node
        for node in open_nodes(state, state.nodes.live.keys() - taken)
        if copies(_summed_room(node), summed) and not copies(node.room, ask.place)
    ]


def held_by_sums(state: State, ask: Ask | GroupAsk, words: Wording, scales: bool) -> Wording:
    """With no file, nothing says that there is another node to be had."""
    detail = MISCOUNT if scales else f"If the cluster has an autoscaler: {MISCOUNT}"
    fix = words.fix
    if way_round := way_round_sums(state, ask):
        fix = f"Wait for that work to end. Or, if the cluster can grow: {way_round}"
    return Wording(f"{words.detail} {detail}", fix)


def way_round_sums(state: State, ask: Ask | GroupAsk) -> str:
    """A new node alone does not help: the raylet that holds the request goes by sums too."""
    misleading = _misleading_nodes(state, ask)
    return _avoid(misleading) if misleading else ""


def _avoid(nodes: Sequence[Node]) -> str:
    selector = json.dumps({NODE_ID_LABEL: f"!in({','.join(node.id for node in nodes)})"})
    return f"Submit it again with label_selector={selector}, so that Ray looks for another node."


def _summed_room(node: Node) -> FreeResources:
    return FreeResources.of(dict(_as_sums(node.room.free.items())), node.room.labels)


def _as_sums(amounts: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """Under another name, a row of devices is a plain amount to the fit function."""
    return tuple((f"sum of {name}", units) for name, units in amounts)


def more_nodes(launch: Counter[str]) -> str:
    return listed([f"{nodes} more {name}" for name, nodes in launch.items()])


def missed_launch(state: State, demand: Demand, launch: Counter[str], why: str) -> Wording:
    rooms = [node.room for node in open_nodes(state, state.nodes.live)]
    detail = [
        f"{needs(demand.ask)} No running node has room for it.",
        largest_share(demand.ask.shapes, rooms),
        f"It would fit with {more_nodes(launch)}, within the caps.",
        why,
    ]
    fix = way_round_sums(state, demand.ask) or _force_launch(state, launch)
    return Wording(" ".join(filter(None, detail)), fix)


def _force_launch(state: State, launch: Counter[str]) -> str:
    spec = state.spec
    totals = Counter(instance.node_type.name for instance in state.instances.live.values())
    totals = Counter({name: totals[name] + nodes for name, nodes in launch.items()})
    bundles = " + ".join(
        f"[{json.dumps(_whole_node(state, name))}] * {nodes}" for name, nodes in totals.items()
    )
    minimums = [_raise_minimum(spec, name, nodes) for name, nodes in totals.items()]
    request = f"ray.autoscaler.sdk.request_resources(bundles={bundles})"
    return (
        f"Call {request}, or in the cluster file, {listed(minimums)}. If it still waits once the "
        "nodes have joined, ask again for where it fits."
    )


def _raise_minimum(spec: ClusterSpec, name: str, nodes: int) -> str:
    written = nodes if spec.is_launcher else -(-nodes // spec.types[name].hosts)
    return f"raise {_MINIMUM_KEYS[Dialect(spec.dialect)]} of {name} to {written}"


def _whole_node(state: State, name: str) -> dict[str, float]:
    offered = state.spec.types[name].resources
    return {key: _plain(units) for key, units in offered.items() if key not in BYTE_RESOURCES}


def _plain(units: int) -> float:
    number = to_number(units)
    return int(number) if number.is_integer() else number
