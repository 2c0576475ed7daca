"""The *queued* reasons in words: who holds what a demand needs, and which cap stops growth."""

from collections import Counter
from collections.abc import Iterable, Sequence

from roost.core.demands import Ask, Backlog, BundleKey, Group, GroupAsk, GroupState
from roost.core.fit import Misfit, Room, copies, fit
from roost.core.nodes import Lease, LeaseState, Node
from roost.core.placement import open_nodes, search_on
from roost.core.quantities import DEVICE_RESOURCES, ONE, format_units
from roost.core.reasons import Wording
from roost.core.scaling.caps import empty_room
from roost.core.scaling.forecast import Forecast
from roost.core.scaling.plans import Line, Lot, new_nodes
from roost.core.search import Placed
from roost.core.shapes import ANY_BUNDLE, Shape
from roost.core.state import State
from roost.core.why import keys
from roost.core.why.phrases import duration, listed, needs, sentence, without_a_launch
from roost.core.why.remedies import Changes


def busy(forecast: Forecast, want: int) -> Wording:
    state, ask = forecast.state, forecast.lines[want].ask
    shapes = set(ask.shapes)
    nodes = [n for n in state.nodes.live.values() if any(copies(n.empty, s) for s in shapes)]
    if holders := _holders(state, nodes, {name for s in shapes for name, _ in s.amounts}):
        held = f"The nodes that could hold it are in use by {holders}."
    elif holders := _planned(forecast, shapes):
        held = f"The nodes that could hold it go to {holders}."
    elif holders := _holders(state, [n for n in state.nodes.live.values() if n.info.instance_id]):
        held = f"The cluster's places are taken by nodes in use by {holders}."
    else:
        held = "The cluster's places are taken by nodes for other work."
    changes = _raised_caps(forecast, want)
    detail = [needs(ask), held, largest_share(shapes, _rooms(forecast, shapes))]
    busy = forecast.present.busy
    if busy.allocations and any(each is busy.holder for each in forecast.lines[want].demands):
        titles = [state.nodes.live[id].title for id in busy.allocations]
        alone = len(forecast.lines[want].demands) == 1
        holder = busy.holder.title if busy.holder and not alone else "it"
        detail.append(f"What frees on {listed(titles)} is held for {holder}.")
    fix = "wait for that work to end"
    if changes:
        detail.append(_caps_reached(forecast, shapes, changes))
        fix += f", or {listed(changes.steps(state.spec))}"
    else:
        detail.append("No node type can add room for it." * state.knows_node_types)
        fix += f", or {without_a_launch(ask)}"
    return Wording(" ".join(filter(None, detail)), sentence(fix))


def being_freed(ask: Ask | GroupAsk) -> Wording:
    return Wording(
        f"{needs(ask)} The work that holds it has been told to end.",
        "Wait for its processes to exit.",
    )


def held_from(forecast: Forecast, line: Line) -> list[str]:
    """The demands whose holds alone keep a line from fitting."""
    state, busy, ask = forecast.state, forecast.present.busy, line.ask
    titles = {
        f"{hold.group.title}, whose other nodes are starting"
        for id, holds in forecast.present.held.items()
        if isinstance(ask, Ask) and copies(state.nodes.live[id].room, ask.place)
        for hold in holds
    }
    if busy.holder and busy.binds(line.demands[0]):
        nodes = open_nodes(state, busy.allocations if isinstance(ask, Ask) else state.nodes.live)
        if isinstance(search_on(ask, nodes, [node.room for node in nodes]), Placed):
            waited = duration(forecast.now_ms - busy.holder.waiting_since_ms)
            titles.add(f"{busy.holder.title}, which has waited for {waited}")
    return sorted(titles)


def held_for_other(forecast: Forecast, line: Line) -> Wording:
    return Wording(
        f"{needs(line.ask)} The room for it is held for {listed(held_from(forecast, line))}.",
        "Wait for that work to end, or give this a higher priority.",
    )


def bundle_full(state: State, ask: Ask, group: Group, position: int) -> Wording:
    placed = [group.placed[index] for index in group.named(position) if index in group.placed]
    leases = (state.leases[id] for reservation in placed for id in sorted(reservation.leases))
    holders = tally(lease_title(state, lease) for lease in leases)
    where = "The bundles" if position == ANY_BUNDLE else f"Bundle {position}"
    share = largest_share([ask.place], [reservation.room for reservation in placed])
    verb = "are" if position == ANY_BUNDLE else "is"
    return Wording(
        f"{needs(ask)} {where} of {group.title} {verb} in use by {holders}. {share}".strip(),
        "Wait for that work to end, or reserve more in the group.",
    )


def _holders(state: State, nodes: Iterable[Node], resources: set[str] | None = None) -> str:
    def matters(amounts: Iterable[tuple[str, int]]) -> bool:
        return resources is None or any(name in resources for name, _ in amounts)

    titles: list[str] = []
    bundles: list[BundleKey] = []
    for node in nodes:
        leases = (state.leases[id] for id in sorted(node.leases))
        titles += [
            lease_title(state, lease)
            for lease in leases
            if not lease.bundle and matters(lease.allocation.amounts)
        ]
        bundles += [b for b in node.bundles if matters(state.reservation(b).allocation.amounts)]
    for group in (state.groups.live[id] for id in sorted({b.group_id for b in bundles})):
        titles.append(group.title + " (ending)" * (group.state is GroupState.REMOVED))
    return tally(titles)


def _suitable(forecast: Forecast, shapes: set[Shape]) -> list[Lot]:
    """The forecast's nodes that could hold one of the shapes if they were empty."""
    return [
        lot
        for lot in forecast.now.plan.lots
        if any(copies(forecast.empty_room(lot), shape) for shape in shapes)
    ]


def _rooms(forecast: Forecast, shapes: set[Shape]) -> list[Room]:
    return [lot.room for lot in _suitable(forecast, shapes)]


def _planned(forecast: Forecast, shapes: set[Shape]) -> str:
    counts: Counter[str] = Counter()
    for lot in _suitable(forecast, shapes):
        for seat in lot.seats:
            title = forecast.lines[seat.want].demands[seat.copy].title
            counts[title] = counts[title] + seat.leases * lot.nodes or 1
    return tally(counts)


def lease_title(state: State, lease: Lease) -> str:
    demand = state.leasing(lease.demand_id)
    if demand is None or lease.state is LeaseState.REVOKED:
        return f"{lease.kind} (ending)"
    name = state.pulse.of(lease).task_name
    return f"{lease.kind} {name}" if name and isinstance(demand, Backlog) else demand.title


def tally(titles: Iterable[str] | Counter[str]) -> str:
    counts = Counter(titles).most_common()
    return listed([title if count == 1 else f"{count:,} x {title}" for title, count in counts])


def largest_share(shapes: Iterable[Shape], rooms: Sequence[Room]) -> str:
    """Leftovers on separate devices look like enough when they are added up."""
    shares = {
        (name, units)
        for shape in shapes
        for name, units in shape.amounts
        if name in DEVICE_RESOURCES
    }
    for name, units in sorted(shares):
        found = [fit(room, Shape(((name, min(units, ONE)),))) for room in rooms]
        if found and all(isinstance(each, Misfit) for each in found):
            largest = max(max(room.devices.get(name, {0: 0}).values()) for room in rooms)
            if largest:
                return f"The largest free share of one {name} is {format_units(largest)}."
    return ""


def _raised_caps(forecast: Forecast, want: int) -> Changes | None:
    """The caps under which the planner seats this want, and all that are ahead of it."""
    spec, plan = forecast.state.spec, forecast.uncapped.plan
    if plan.unseated[want]:
        return None
    headroom = forecast.after_back_off.headroom
    more = new_nodes(lot for lot in plan.lots if lot.seats and lot.seats[0].want <= want)
    more = Counter({name: spec.types[name].whole_replicas(nodes) for name, nodes in more.items()})
    totals = {name: headroom.existing[name] + nodes for name, nodes in more.items()}
    caps = {name: nodes for name, nodes in totals.items() if nodes > spec.bounds[name].maximum}
    cluster_cap = spec.max_workers + max(more.total() - headroom.nodes_left(), 0)
    changes = Changes(frozenset(), caps, cluster_cap)
    return changes if changes.raises_a_cap(spec) else None


def _caps_reached(forecast: Forecast, shapes: set[Shape], changes: Changes) -> str:
    """The caps that stop the next launch; or if one could be made, those that make it too few."""
    spec, headroom = forecast.state.spec, forecast.after_back_off.headroom
    if not spec.autoscaling:
        return "Autoscaling is off."
    full, cluster_is_full = list(changes.type_caps), changes.cluster_cap > spec.max_workers
    usable = [t for t in spec.node_types if spec.bounds[t.name].maximum]
    suitable = [t for t in usable if any(copies(empty_room(t), shape) for shape in shapes)]
    if suitable and not any(headroom.may_launch(t.name) for t in suitable):
        full = [t.name for t in suitable if not headroom.replicas_left(t.name)]
        cluster_is_full = any(headroom.nodes_left() < t.hosts for t in suitable)
    caps = [keys.type_cap(spec, name) for name in full]
    if cluster_is_full and (keys.is_launcher(spec) or not caps):
        caps.append(f"the cluster's max_workers is {spec.max_workers}")
    return f"The cluster cannot grow enough, because {listed(caps)}."
