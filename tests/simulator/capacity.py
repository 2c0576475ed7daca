"""Works out what a cluster could hold, by trying every purchase and every assignment.

It reads the state's records, and calls none of the core's fit, search or planner. An offer is a
pair of one node's free resources and its labels.
"""

from collections import Counter
from itertools import product
from typing import NamedTuple

from roost.core.state.demands import Group
from tests.support import brute_force
from tests.support.brute_force import ONE


class Request(NamedTuple):
    """Shapes that must all be placed at once, by a group's strategy."""

    shapes: tuple
    strategy: str = "PACK"
    # The ids of the nodes that it may not use.
    barred: tuple = ()

    @classmethod
    def of(cls, demand):
        """Return the request for one more lease, or for the bundles that a group lacks."""
        if not isinstance(demand, Group):
            return cls((demand.ask.to_place,))
        apart = demand.strategy == "STRICT_SPREAD"
        return cls(demand.ask.bundles, demand.strategy, demand.ask.kept if apart else ())

    def fits(self, offers):
        """True if the shapes can all be placed on these offers."""
        useful = [o for o in offers if any(brute_force.holds(*o, [s]) for s in self.shapes)]
        return brute_force.fits(self.shapes, self.strategy, useful)


class Copies(Request):
    """A request of equal shapes, too many to try every assignment, so it counts node by node."""

    def fits(self, offers):
        sizes = range(1, len(self.shapes) + 1)
        fitting = sum(brute_force.holds(*o, self.shapes[:size]) for o in offers for size in sizes)
        return fitting >= len(self.shapes)


def left_of(resources, devices, labels, holdings):
    """Return the offer that is left after `holdings`, which are (amounts, device shares)."""
    free, devices = dict(resources), dict(devices)
    for amounts, shares in holdings:
        for name, units in amounts:
            free[name] -= units
        for share in shares:
            devices[share.device] -= share.units
    return free | {"GPU": list(devices.values())}, labels


def node_offer(node, leases=(), groups=()):
    """Return a node's offer, less those of the leases and the groups' bundles that are on it."""
    held = [
        (x.amounts_in_use, x.allocation.shares)
        for x in leases
        if x.node_id == node.id and not x.bundle
    ]
    held += [r.allocation[:2] for g in groups for r in g.placed.values() if r.node_id == node.id]
    devices = dict.fromkeys(range(node.info.resources.get("GPU", 0) // ONE), ONE)
    keys = (key for x in leases if x.node_id == node.id for key, _ in x.allocation.counts)
    counts = Counter(("leases", key) for key in keys)
    return left_of({**node.info.resources, **counts}, devices, node.info.labels, held)


def fits_now(state, request):
    return fits_beside(state, request, state.leases.values(), state.groups.live.values())


def fits_beside(state, request, leases, groups):
    return request.fits(_offers(state, request, leases, groups))


def fits_bundle(state, demand, leases):
    """True if the demand fits in some bundle that it names, beside these leases."""
    group, request = state.groups.live[demand.ask.bundle.group_id], Request.of(demand)
    for position in group.named(demand.ask.bundle.position):
        if placed := group.usable(position):
            inside = [
                (x.amounts_in_use, x.allocation.shares) for x in leases if x.id in placed.leases
            ]
            devices = {share.device: share.units for share in placed.allocation.shares}
            labels = state.nodes.live[placed.node_id].info.labels
            if request.fits([left_of(placed.allocation.amounts, devices, labels, inside)]):
                return True
    return False


def fits_ever(state, request, resumed=False, uncapped=False):
    """True if the request fits an empty cluster that has grown to its caps.

    With `resumed` the suspended types count too, and with `uncapped` no cap applies.
    """
    spec, named = state.spec, {id for shape in request.shapes for id in shape.wanted_nodes}
    fixed = [n for n in state.nodes.live.values() if not n.info.instance_id or n.id in named]
    offers = [node_offer(node) for node in fixed]
    if not any(node.info.head for node in fixed):
        offers += _new([spec.types[spec.head_type]])
    if uncapped:
        return request.fits(offers + _new(spec.node_types) * len(request.shapes))
    return any(request.fits(offers + new) for new in _purchases(spec, [], [], resumed))


def fits_by_growing(state, request, leases, groups):
    """True if the request fits once only these holders are left, and the cluster has scaled.

    Any worker that has none of those holders may be replaced by another.
    """
    nodes, used = state.nodes.live, {lease.node_id for lease in leases}
    used.update(placed.node_id for group in groups for placed in group.placed.values())
    used.update(id for shape in request.shapes for id in shape.wanted_nodes)
    used.update(id for id, node in nodes.items() if node.pinned or not node.info.instance_id)
    instances = state.instances.live.values()
    replicas = {instance.replica_id for instance in instances if instance.node_id in used}
    kept = [instance for instance in instances if instance.replica_id in replicas]
    used.update(instance.node_id for instance in kept)
    staying = [i for i in kept if i.node_id in nodes and not nodes[i.node_id].drain]
    offers = _offers(state, request, leases, groups, among=used)
    purchases = _purchases(state.spec, kept, staying, barred=_not_bought_for(state, request))
    return request.fits(_offers(state, request, leases, groups)) or any(
        request.fits(offers + new) for new in purchases
    )


def _not_bought_for(state, request):
    """Return the GPU types, if the request uses no GPU and an empty cluster needs none for it."""
    spec = state.spec
    barred = {each.name for each in spec.node_types if each.resources.get("GPU")}
    if not barred or any(shape.amount("GPU") for shape in request.shapes):
        return set()
    plain = [t for t in spec.node_types if t.name not in barred and spec.bounds[t.name].maximum]
    if not any(brute_force.holds(*o, [shape]) for o in _new(plain) for shape in request.shapes):
        return set()
    fixed = [node_offer(n) for n in state.nodes.live.values() if not n.info.instance_id]
    fits = any(request.fits(fixed + new) for new in _purchases(spec, [], [], barred=barred))
    return barred if fits else set()


def cap_shortfall(*question):
    return job_shortfall(*question) or queue_shortfall(*question)


def held_by(queue, leases, groups):
    """Return the sum of what a queue has among these holders."""
    held = [x.amounts_in_use for x in leases if x.share_key.queue == queue and not x.bundle]
    held += [r.allocation.amounts for g in groups if g.queue == queue for r in g.placed.values()]
    return _total(held)


def queue_shortfall(state, demand, extra, leases, groups):
    """True if `extra`, beside these holders, would pass the limit of the demand's queue."""
    total = held_by(demand.queue, leases, groups) + extra
    limit = state.spec.queue(demand.queue).limit
    return any(total[name] > limit.get(name, total[name]) for name in cost(demand))


def job_shortfall(state, demand, extra, leases, groups):
    """True if `extra`, beside these holders, would pass a cap of one of the demand's jobs."""
    for job in filter(None, map(state.jobs.live.get, demand.ask.accounts)):
        held = [lease.amounts_in_use for lease in leases if job.id in lease.accounts]
        held += [
            r.allocation.amounts for g in groups if job.id in g.accounts for r in g.placed.values()
        ]
        total = _total(held) + extra
        if any(
            total[name] > job.spec.max_resources.get(name, total[name]) for name in cost(demand)
        ):
            return True
    return False


def cost(demand, times=1):
    shapes = demand.ask.bundles if isinstance(demand, Group) else [demand.ask.to_run]
    return _total([shape.amounts for shape in shapes] * times)


def _total(holdings):
    return sum((Counter(dict(amounts)) for amounts in holdings), Counter())


def _offers(state, request, leases, groups, among=None):
    return [
        node_offer(node, leases, groups)
        for id, node in state.nodes.live.items()
        if not node.drain and id not in request.barred and (among is None or id in among)
    ]


def _new(node_types):
    return [(node_type.resources, node_type.labels) for node_type in node_types]


def _purchases(spec, kept, staying, resumed=False, barred=()):
    """Yield every set of new workers that meets the minimums and caps, beside those `kept`.

    Of the `barred` types, it has only what their minimums call for.
    """
    ranges = []
    for each in spec.node_types:
        most = 0 if each.suspended and not resumed else each.max_workers
        most -= sum(instance.node_type.name == each.name for instance in kept)
        least = 0 if each.suspended else each.min_workers
        least -= sum(instance.node_type.name == each.name for instance in staying)
        counts = [n for n in range(0, max(most, 0) + 1, each.hosts) if n >= least]
        ranges.append(counts[:1] if each.name in barred else counts)
    # The largest first, as they are the likeliest to fit.
    for counts in sorted(product(*ranges), key=sum, reverse=True):
        if len(kept) + sum(counts) <= spec.max_workers:
            yield _new(t for t, n in zip(spec.node_types, counts, strict=True) for _ in range(n))
