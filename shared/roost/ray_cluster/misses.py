"""Words for the placements and launches that Ray has missed, and for what its user can do.

Many misses have one cause: Ray adds up what is free on a node's devices, so it takes two half-free
GPUs for a free one. "By sums" means fitting work in that way. `diagnosis` calls these functions.
"""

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
from roost.ray_cluster.findings import RayPlacement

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


def missed_lease(state: State, ask: Ask, placements: Sequence[RayPlacement]) -> Wording:
    """Explain a task or actor that fits on the running nodes, and that Ray has not started."""
    free = f"{needs(ask)} That is free on {nodes_of(placements)}, and Ray has not started it there."
    if misleading := _misleading_nodes(state, ask, placements):
        return Wording(
            f"{free} Ray goes by sums, so it holds it for {listed([n.title for n in misleading])}. "
            + largest_share(ask.shapes, [node.resources for node in misleading]),
            _avoid(misleading),
        )
    return Wording(
        f"{free} Ray does not report a scheduling strategy, or an argument that it is still "
        "fetching, and either would explain this.",
        "Drop any scheduling_strategy that ties it to other nodes; if it has none, see raylet.out "
        "on that node.",
    )


def missed_group(group: Group, ask: GroupAsk, placements: Sequence[RayPlacement]) -> Wording:
    """Explain a group that fits on the running nodes, and that Ray has not placed."""
    steps = list(filter(None, [_pins(group, placements), _order(placements)]))
    how = f"with {', and '.join(steps)}" if steps else "as it is"
    return Wording(
        f"{needs(ask)} It fits the running nodes now, and Ray's placement has missed it: "
        "Ray tries one greedy order, and does not go back on a choice.",
        f"Remove the group and create it again {how}.",
    )


def _pins(group: Group, placements: Sequence[RayPlacement]) -> str:
    """Suggest selectors that pin each bundle to its node, unless all of them go on one."""
    if len({placement.node_id for placement in placements}) == 1 and len(placements) == len(
        group.bundles
    ):
        return ""
    if len(placements) < len(group.bundles) or len(placements) > _MAX_SPELT_OUT:
        return f"a bundle_label_selector that gives each bundle its node's {NODE_ID_LABEL}"
    pins = [{NODE_ID_LABEL: placement.node_id} for placement in placements]
    return f"bundle_label_selector={json.dumps(pins)}"


def _order(placements: Sequence[RayPlacement]) -> str:
    """Suggest an order of the bundles, if they share devices and are not in that order.

    Ray gives each share the fullest device that it fits on, so the bundles must come device by
    device.
    """
    devices = Counter(
        (placement.node_id, *share[:2]) for placement in placements for share in placement.shares
    )
    if max(devices.values(), default=0) < 2:
        return ""
    ordered = sorted(
        placements, key=lambda s: (s.node_id, [(r, d, -units) for r, d, units in s.shares])
    )
    if ordered == list(placements):
        return ""
    if len(placements) > _MAX_SPELT_OUT or len({placement.node_id for placement in placements}) > 1:
        return "the bundles (and their selectors) listed device by device, as below"
    bundles = [
        {name: _plain_number(units) for name, units in placement.shape.amounts}
        for placement in ordered
    ]
    return f"the bundles in this order: {json.dumps(bundles)}"


def nodes_of(placements: Sequence[RayPlacement]) -> str:
    return listed(list(dict.fromkeys(placement.node for placement in placements)))


def fits_by_sums(state: State, demand: Demand) -> bool:
    """True if a demand for devices fits the running nodes by sums, as Ray's autoscaler sees it.

    Call it only for a demand that does not truly fit.
    """
    if not any(name in DEVICE_RESOURCES for s in demand.ask.shapes for name, _ in s.amounts):
        return False
    ask, nodes = demand.ask, open_nodes(state, state.nodes.live)
    shapes = tuple(shape._replace(amounts=_as_sums(shape.amounts)) for shape in ask.shapes)
    ask = ask._replace(bundles=shapes) if isinstance(ask, GroupAsk) else Ask(shapes[0], shapes[0])
    return isinstance(search_on(ask, nodes, list(map(_free_by_sums, nodes))), Placed)


def _misleading_nodes(
    state: State, ask: Ask | GroupAsk, but: Sequence[RayPlacement] = ()
) -> list[Node]:
    """Return the nodes, besides those of `but`, where a lease fits by sums and not by devices."""
    if isinstance(ask, GroupAsk) or ask.bundle:
        return []
    summed = ask.to_place._replace(amounts=_as_sums(ask.to_place.amounts))
    taken = {placement.node_id for placement in but}
    return [
        node
        for node in open_nodes(state, state.nodes.live.keys() - taken)
        if copies(_free_by_sums(node), summed) and not copies(node.resources, ask.to_place)
    ]


def stuck_by_sums(state: State, ask: Ask | GroupAsk, words: Wording, scales: bool) -> Wording:
    """Add to a reason that Ray's autoscaler miscounts, for a diagnosis with no cluster file.

    Without the file, nothing says that another node can be had. `scales` is True if the cluster is
    known to have an autoscaler.
    """
    detail = MISCOUNT if scales else f"If the cluster has an autoscaler: {MISCOUNT}"
    fix = words.fix
    if workaround := _workaround_for_sums(state, ask):
        fix = f"Wait for that work to end. Or, if the cluster can grow: {workaround}"
    return Wording(f"{words.detail} {detail}", fix)


def _workaround_for_sums(state: State, ask: Ask | GroupAsk) -> str:
    """Suggest a selector that avoids the misleading nodes, if there are any.

    A new node alone does not help, since the raylet that has the request goes by sums too.
    """
    misleading = _misleading_nodes(state, ask)
    return _avoid(misleading) if misleading else ""


def _avoid(nodes: Sequence[Node]) -> str:
    selector = json.dumps({NODE_ID_LABEL: f"!in({','.join(node.id for node in nodes)})"})
    return f"Submit it again with label_selector={selector}, so that Ray looks for another node."


def _free_by_sums(node: Node) -> FreeResources:
    return FreeResources.of(dict(_as_sums(node.resources.amounts.items())), node.resources.labels)


def _as_sums(amounts: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """Rename the resources, so that fitting takes a node's devices for one plain amount."""
    return tuple((f"sum of {name}", units) for name, units in amounts)


def more_nodes(launch: Counter[str]) -> str:
    return listed([f"{nodes} more {name}" for name, nodes in launch.items()])


def missed_launch(state: State, demand: Demand, launch: Counter[str], why: str) -> Wording:
    """Explain a demand that new nodes would fit, and that Ray's autoscaler launches none for."""
    free = [node.resources for node in open_nodes(state, state.nodes.live)]
    detail = [
        f"{needs(demand.ask)} No running node has room for it.",
        largest_share(demand.ask.shapes, free),
        f"It would fit with {more_nodes(launch)}, within the caps.",
        why,
    ]
    fix = _workaround_for_sums(state, demand.ask) or _force_launch(state, launch)
    return Wording(" ".join(filter(None, detail)), fix)


def _force_launch(state: State, launch: Counter[str]) -> str:
    """Suggest two ways to make Ray's autoscaler launch these nodes."""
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
    return {
        key: _plain_number(units) for key, units in offered.items() if key not in BYTE_RESOURCES
    }


def _plain_number(units: int) -> float:
    number = to_number(units)
    return int(number) if number.is_integer() else number
