"""Checks Roost's promise: every demand runs, or has a reason that brute force confirms."""

from collections import Counter
from fractions import Fraction

from roost.core.state.demands import Group
from roost.core.views.status import everything
from tests.simulator import capacity, preemption
from tests.simulator.capacity import Copies, Request
from tests.support import brute_force


def check(cluster, at_rest):
    """Check the reason of all that waits, and return the codes that were confirmed.

    `at_rest` means that no fault is left and nothing is on its way, so no reason may be temporary.
    """
    state, entries = cluster.state, cluster.why()
    waiting = {d.id: [e for e in entries if e.id == d.id] for d in everything(state) if d.unmet}
    judge, confirmed = _Judge(state, waiting, at_rest), []
    for id, its in waiting.items():
        demand = state.demand(id)
        logged = [reason.code for reason in demand.reasons]
        assert [entry.reason for entry in its] == logged, f"the log says {logged}, and not {its}"
        assert all(e.detail and bool(e.fix) == (e.outlook != "coming") for e in its), its
        # Tasks that wait for an environment have their leases, so they are not unmet.
        its[:] = [entry for entry in its if entry.reason != "PREPARING_ENV"]
        assert sum(entry.count for entry in its) == demand.unmet, f"{id} is not all explained"
    for floor in state.floors.values():
        _check_floor(state, floor, [entry for entry in entries if entry.id == floor.id])
    for id, its in waiting.items():
        demand, ahead = state.demand(id), 0
        judge.check_it_cannot_run(demand, its[0])
        if at_rest and state.preemptible and not _bundle(demand):
            preemption.check_none_would_serve(state, demand)
        for entry in its:
            if confirm := getattr(judge, entry.reason.lower(), None):
                assert confirm(demand, ahead), f"{id} is not {entry.reason}: {entry.detail}"
                confirmed.append(entry.reason)
            else:
                assert not at_rest, f"{id} stays {entry.reason}: {entry.detail}"
            ahead += entry.count
    return confirmed


def _check_floor(state, floor, entries):
    """Check a floor's reason. A floor is planned greedily, so it may fall short if it says so."""
    ((shape, count),) = floor.shapes
    if capacity.fits_ever(state, Copies((shape,) * count)):
        assert all("fall short" in entry.detail for entry in entries), f"it could fit: {entries}"
    else:
        assert [entry.outlook for entry in entries] == ["never"], f"{floor.id} cannot be met"


class _Judge:
    """Confirms reasons: the method named after a code says whether it is true of a demand.

    `ahead` is how many of the demand's leases have another reason that comes first.
    """

    def __init__(self, state, waiting, at_rest):
        self.state, self.waiting, self.at_rest = state, waiting, at_rest
        self.holders = list(state.leases.values()), list(state.groups.live.values())

    def check_it_cannot_run(self, demand, first):
        state, request = self.state, Request.of(demand)
        if _bundle(demand):
            fits = capacity.fits_bundle(state, demand, self.holders[0])
            fits = fits and not self._is_in_a_warned_group(demand)
        else:
            excused = (
                self._held_for(demand)
                or self._is_capped(demand, 1)
                or _is_releasing_bundles(demand)
                or demand.id in state.preemptions
            )
            fits = not excused and capacity.fits_now(state, request)
            possible = first.outlook == "never" or capacity.fits_ever(state, request)
            assert possible, f"{demand.id} can never run, and reads {first.reason}"
        assert not fits, f"{demand.id} fits now, and reads {first.reason}"

    def no_node_type(self, demand, ahead):
        if _bundle(demand):
            return not capacity.fits_bundle(self.state, demand, ())
        return self._never(demand, lambda r: not capacity.fits_ever(self.state, r, uncapped=True))

    def max_workers(self, demand, ahead):
        return self._never(demand, lambda r: capacity.fits_ever(self.state, r, uncapped=True))

    def suspended(self, demand, ahead):
        return self._never(demand, lambda r: capacity.fits_ever(self.state, r, resumed=True))

    def busy(self, demand, ahead):
        """True unless growing would help.

        Until the cluster rests, launches may go to other work.
        """
        request = Request.of(demand)
        return not (self.at_rest and capacity.fits_by_growing(self.state, request, *self.holders))

    def preempting(self, demand, ahead):
        """True if it fits, and is under its caps, once the work that is leaving has gone."""
        staying = preemption.staying(self.state)
        return not self.at_rest and preemption.runs_beside(self.state, demand, *staying)

    def guarantee_blocked(self, demand, ahead):
        return self.busy(demand, ahead) and preemption.is_blocked(self.state, demand)

    def gave_way(self, demand, ahead):
        """True if it is work that may be stopped, and one of the waits for other work is true."""
        waits = [self.busy, self.held_for_other, self.job_limit, self.queue_limit]
        if _bundle(demand):
            waits = [self._is_in_a_warned_group, self.bundle_full, self.waiting_for_group]
        return demand.preemptible and any(confirm(demand, ahead) for confirm in waits)

    def _is_in_a_warned_group(self, demand, ahead=0):
        return _bundle(demand).group_id in self.state.preemptions

    def job_limit(self, demand, ahead):
        return self._is_at_a_cap(capacity.job_shortfall, demand, ahead)

    def queue_limit(self, demand, ahead):
        is_too_low = capacity.queue_shortfall(self.state, demand, capacity.cost(demand), (), ())
        if is_too_low != (self.waiting[demand.id][-1].outlook == "never"):
            return False
        return self._is_at_a_cap(capacity.queue_shortfall, demand, ahead)

    def queue_share(self, demand, ahead):
        """True if it is BUSY, and another queue that is no better off waits for the same nodes."""
        own = self._standing(demand)
        others = map(self.state.demand, self.waiting)
        return (
            self.busy(demand, ahead)
            and own > (True, 0)
            and any(self._competes(demand, x) and self._standing(x) <= own for x in others)
        )

    def _standing(self, demand):
        """Return whether its queue has its guarantee, and then the part of that or its share."""
        queue = self.state.spec.queue(demand.queue)
        held = capacity.held_by(queue.name, *self.holders)
        promised = queue.guaranteed.keys() & capacity.cost(demand).keys()
        if (part := max((Fraction(held[n], queue.guaranteed[n]) for n in promised), default=1)) < 1:
            return False, part
        total = sum((Counter(n.info.resources) for n in self.state.nodes.live.values()), Counter())
        return True, max((Fraction(held[n], total[n] * queue.weight) for n in held), default=0)

    def _competes(self, demand, other):
        if other.queue == demand.queue or not capacity.cost(demand) & capacity.cost(other):
            return False
        offers = map(capacity.node_offer, self.state.nodes.live.values())
        return any(
            all(any(brute_force.holds(*o, [s]) for s in x.ask.shapes) for x in (demand, other))
            for o in offers
        )

    def _is_at_a_cap(self, shortfall, demand, ahead):
        if self.at_rest:
            return shortfall(self.state, demand, capacity.cost(demand, ahead + 1), *self.holders)
        accounts, wanted = set(demand.ask.accounts), Counter()
        for other in map(self.state.demand, self.waiting):
            if accounts.intersection(other.ask.accounts):
                wanted += capacity.cost(other, other.unmet)
        return shortfall(self.state, demand, wanted, *self.holders)

    def held_for_other(self, demand, ahead):
        fits = capacity.fits_now(self.state, Request.of(demand))
        return fits and self._held_for(demand) and not self.at_rest

    def bundle_full(self, demand, ahead):
        return capacity.fits_bundle(self.state, demand, ()) and not self._lacks_a_bundle(demand)

    def waiting_for_group(self, demand, ahead):
        (cause,) = self.waiting[_bundle(demand).group_id]
        return self._lacks_a_bundle(demand) and self.waiting[demand.id][0].outlook == cause.outlook

    def deadlock(self, demand, ahead):
        """True if the demand stays stuck once everything that could end has ended."""
        state, (leases, groups) = self.state, self._stuck_holders()
        if _bundle(demand):
            return not capacity.fits_bundle(state, demand, leases)
        capped = capacity.cap_shortfall(state, demand, capacity.cost(demand), leases, groups)
        return capped or not capacity.fits_by_growing(state, Request.of(demand), leases, groups)

    def _stuck_holders(self):
        state = self.state
        stuck = {id for id, its in self.waiting.items() if self._is_stuck(its[0])}
        blocked = {id: set(each.demand_ids) for id, each in state.awaited.items() if each.untimed}
        while True:
            owners = {state.leases[id].demand_id for id in blocked} & state.actors.live.keys()
            free = [id for id, awaited in blocked.items() if not awaited & (stuck | owners)]
            if not free:
                break
            del blocked[free[0]]
        leases = [state.leases[id] for id in blocked]
        stuck.update(lease.bundle.group_id for lease in leases if lease.bundle)
        return leases, [group for id, group in state.groups.live.items() if id in stuck]

    def _is_stuck(self, entry):
        if entry.reason == "WAITING_FOR_GROUP":
            return self._is_stuck(self.waiting[_bundle(self.state.demand(entry.id)).group_id][0])
        return entry.reason == "DEADLOCK" or entry.outlook == "never"

    def _never(self, demand, has_the_cause):
        """True if the demand can never fit, for this cause.

        A half-placed group is judged by the bundles that it lacks, or as if it began afresh.
        """
        requests = [Request.of(demand)]
        if isinstance(demand, Group) and demand.placed:
            requests.append(Request(demand.bundles, demand.strategy))
        return any(not capacity.fits_ever(self.state, r) and has_the_cause(r) for r in requests)

    def _is_capped(self, demand, times):
        wanted = capacity.cost(demand, times)
        return capacity.cap_shortfall(self.state, demand, wanted, *self.holders)

    def _held_for(self, demand):
        """Return the other waiting demands, none less urgent in its queue, with capacity held."""
        state, hold = self.state, self.state.busy_hold
        ids = [hold.demand_id] if hold else []
        for id, instance_ids in state.earmarked_instances.items():
            coming = any(state.instances.live[i].state == "LAUNCHING" for i in instance_ids)
            ids += [id] if coming or id in state.deferred else []
        others = (state.demand(id) for id in ids if id != demand.id)
        nominated = [state.demand(id) for id in state.nominations]
        return nominated + [
            other
            for other in others
            if other.unmet and (other.priority >= demand.priority or other.queue != demand.queue)
        ]

    def _lacks_a_bundle(self, demand):
        group = self.state.groups.live[_bundle(demand).group_id]
        size = demand.ask.to_place._replace(selector=())
        absent = (p for p in group.named(_bundle(demand).position) if not group.usable(p))
        sizes = (dict(group.bundles[position].amounts) for position in absent)
        return any(brute_force.holds(_as_devices(each), {}, [size]) for each in sizes)


def _bundle(demand):
    return getattr(demand.ask, "bundle", None)


def _is_releasing_bundles(demand):
    return isinstance(demand, Group) and demand.has_ending_bundles


def _as_devices(amounts):
    whole, share = divmod(amounts.get("GPU", 0), brute_force.ONE)
    return amounts | {"GPU": [brute_force.ONE] * whole + [share]}


def check_nothing_is_left(cluster):
    """Check that the cluster is empty and at its minimum, once the work has ended."""
    state = cluster.state
    assert not (everything(state) or state.leases or state.queues or state.earmarked_instances)
    assert not (state.busy_hold or state.awaited or state.preparing or state.deferred)
    assert not (state.usage.by_job or state.waiting.by_job or state.waiting.by_ask)
    assert not (state.preemptible or state.preemptible_by_class)
    assert not (state.preemptions or state.nominations)
    assert not (state.explained or state.verdicts or state.names)
    assert all(node.resources == node.empty for node in state.nodes.live.values())
    assert cluster.provider.launched.keys() == state.instances.live.keys(), "an instance leaked"
    launched = Counter(node_type.name for node_type, _ in cluster.provider.launched.values())
    minimum = Counter({name: bounds.minimum for name, bounds in state.spec.bounds.items()})
    assert launched == minimum, f"it keeps {dict(launched)}, and its minimum is {dict(+minimum)}"
