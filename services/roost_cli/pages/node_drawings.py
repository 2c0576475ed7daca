"""Works out what `roost plan` draws: the demands on each node and device of a plan.

Nodes that would look the same are counted together. `plan_page` turns the drawings into text.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from roost.core.fit.resources import Share
from roost.core.model.quantities import CPU, MEMORY
from roost.core.model.shapes import Shape
from roost.core.model.spec import UNKNOWN_MEMORY
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.views.preview import PreviewNodes
from roost_cli.output.display import in_order

Demands = Mapping[str, WorkloadTasks | WorkloadGroups]
# Some demands by name, each with a number.
Tally = tuple[tuple[str, int], ...]


class Gauge(NamedTuple):
    """One bar: a resource of a node, or some equal devices, and what each demand takes of it."""

    resource: str
    total: int
    taken: Tally
    devices: range | None = None


class Drawing(NamedTuple):
    """All that is shown of one node."""

    node_type: str
    head: bool
    # How many tasks or bundles of each demand are on it.
    holds: Tally
    gauges: tuple[Gauge, ...]


def drawings(nodes: Iterable[PreviewNodes], demands: Demands) -> Counter[Drawing]:
    """Count the nodes by their drawing. Which copy of a group a node has does not show."""
    drawn: dict[object, Drawing] = {}
    found: Counter[Drawing] = Counter()
    for equal in nodes:
        holds = tuple(held._replace(copy=None) for held in equal.holds)
        key = equal.node_type, equal.head, holds, tuple(equal.shares)
        if key not in drawn:
            drawn[key] = _draw(equal, demands)
        found[drawn[key]] += equal.nodes
    return found


def cells(gauge: Gauge, width: int) -> list[tuple[str, int]]:
    """Return how many cells of a bar each demand fills.

    Each gets at least one while there are enough, and one stays empty unless all is taken.
    """
    used = sum(units for _, units in gauge.taken)
    usable = width - 1 if used < gauge.total else width
    parts, edge, so_far = [], 0, 0
    for position, (name, units) in enumerate(gauge.taken, 1):
        so_far += units
        end = max(round(width * so_far / gauge.total), edge + 1)
        # Leave a cell for each demand that is still to come.
        later = len(gauge.taken) - position
        end = min(end, max(usable - later, edge))
        parts.append((name, end - edge))
        edge = end
    return parts


def _draw(node: PreviewNodes, demands: Demands) -> Drawing:
    """Return what one planned node holds, with gauges for its resources and devices."""
    holds: Counter[str] = Counter()
    taken: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for held in node.holds:
        demand = demands[held.demand]
        shape = (
            demand.shape if isinstance(demand, WorkloadTasks) else demand.bundles[held.bundle or 0]
        )
        holds[held.demand] += held.times
        for resource, units in shape.amounts:
            taken[resource][held.demand] += units * held.times
    on_device: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for name, share in _owned_shares(node, demands):
        on_device[share.resource, share.device][name] += share.units
    gauges: list[Gauge] = []
    for resource in in_order(node.empty.amounts):
        if row := node.empty.devices.get(resource):
            each = [Gauge(resource, row[i], _tally(on_device[resource, i])) for i in row]
            gauges += _folded(each)
        elif resource == MEMORY and node.empty.amounts[MEMORY] == UNKNOWN_MEMORY:
            continue
        elif resource in (CPU, MEMORY) or resource in taken:
            gauges.append(Gauge(resource, node.empty.amounts[resource], _tally(taken[resource])))
    return Drawing(node.node_type, node.head, _tally(holds), tuple(gauges))


def _owned_shares(node: PreviewNodes, demands: Demands) -> Iterator[tuple[str, Share]]:
    """Yield each share of a device with the name of the demand that has it.

    A plan pools the shares of tasks with equal shapes, so those are dealt out again by name.
    """
    pools: defaultdict[tuple[Shape, str], deque[Share]] = defaultdict(deque)
    for name, share in node.shares:
        if isinstance(demand := demands[name], WorkloadTasks):
            pools[demand.shape, share.resource].append(share)
        else:
            yield name, share
    for held in node.holds:
        if isinstance(demand := demands[held.demand], WorkloadTasks):
            for resource, units in demand.shape.amounts:
                pool, owed = pools[demand.shape, resource], units * held.times
                while owed and pool:
                    share = pool.popleft()
                    if share.units > owed:
                        pool.appendleft(share._replace(units=share.units - owed))
                        share = share._replace(units=owed)
                    owed -= share.units
                    yield held.demand, share


def _folded(devices: Sequence[Gauge]) -> Iterator[Gauge]:
    """Merge a node's equal devices into one gauge each, fullest first.

    The devices are interchangeable, so they are numbered again in that order.
    """
    start = 0
    fullest_first = sorted(devices, key=lambda g: (-sum(n for _, n in g.taken), g.taken))
    for gauge, count in Counter(fullest_first).items():
        yield gauge._replace(devices=range(start, start + count))
        start += count


def _tally(counts: Counter[str]) -> Tally:
    return tuple(sorted(counts.items()))
