"""Makes clusters of half-used nodes, and checks what consolidation promises.

Like `capacity`, the checks read the state's records, and call none of the core's fit or planner.
"""

import contextlib
from collections import Counter
from dataclasses import replace
from itertools import product

from roost.core.consolidation.survey import Survey
from roost.core.model.errors import Refused
from roost.core.model.quantities import ONE
from roost.core.model.spec import ConsolidationSpec, NodeType
from roost.core.plan.caps import node_cost
from roost.core.state.demands import Actor, Backlog, Group
from roost.core.views.lookup import Subject, SubjectKind
from roost.core.views.node_reasons import node_reasons
from roost.internal.causes_pb2 import Cause
from tests.simulator import capacity
from tests.simulator.capacity import Request
from tests.support import brute_force

# Beyond this many leases and bundles, trying every assignment takes too long.
_MOST_TRIED = 3


def draw_spec(random, spec):
    """Return the spec with types that have room to grow, and mostly with prices."""
    priced = random.random() < 0.7
    types = [
        NodeType(
            name,
            {"CPU": cpus * ONE, "GPU": gpus * ONE},
            {"zone": zone},
            min_workers=random.choice([0, 0, 0, 1]),
            max_workers=random.choice([2, 4]),
            hosts=random.choice([1] * 7 + [2]),
            price_micros=random.randint(cpus - 1, cpus + 2) * 100_000 if priced else None,
        )
        for name, zone, cpus, gpus in (("s", "a", 2, 0), ("m", "b", 4, 1), ("l", "a", 6, 0))
    ]
    settings = ConsolidationSpec(
        enabled=random.random() < 0.95,
        max_nodes=random.choice([1, 2, 10]),
        after_ms=random.choice([None, 0, 4000]),
        min_saving=random.choice([0, ONE // 10, ONE // 2]),
    )
    return replace(
        spec,
        node_types=(spec.types[spec.head_type], *types),
        max_workers=random.choice([6, 6, 7]),
        idle_timeout_ms=random.choice([1000, 8000]),
        consolidation=settings,
    )


def fill(workload):
    """Submit work that is mostly movable, in each way that there is."""
    cluster, random = workload.cluster, workload.random
    job = cluster.job(f"half-{len(cluster.log)}")
    for number in range(random.randint(5, 10)):
        name, willing = f"{job}-{number}", {"preemptible": random.random() < 0.85, "job": job}
        needs = random.choice([{"CPU": 1}, {"CPU": 1}, {"CPU": 2}, {"CPU": 1, "GPU": 0.4}])
        match random.choice(["actor"] * 5 + ["replica", "replica", "tasks", "group", "stream"]):
            case "actor":
                cluster.actor(name, needs, **willing)
            case "replica":
                cluster.replica(name, needs, job=job, per_node=random.choice([0, 0, 1]))
            case "tasks":
                cluster.tasks(name, needs, count=random.randint(1, 2), **willing)
            case "group":
                cluster.group(
                    name, [needs] * 2, random.choice(["PACK", "STRICT_SPREAD"]), **willing
                )
            case "stream":
                # It begins when the rest is thinned out, as it would be over by then.
                cluster.job(f"{job}-stream", cap={"CPU": 1})


def thin_out(workload):
    cluster, random, state = workload.cluster, workload.random, workload.cluster.state
    for id in [id for id in state.jobs.live if id.endswith("-stream")]:
        with contextlib.suppress(Refused):
            cluster.tasks(f"{id}-tasks", {"CPU": 1}, count=6, takes=random.choice([5, 90]), job=id)
    cluster.exchange()
    for id in list(cluster.state.actors.live):
        if random.random() < 0.55:
            cluster.say(f"$ kill {id}")
            cluster.kill(id)


class MoveLedger:
    """Checks each batch for what moves must never do. `preemption` checks their warnings."""

    def __init__(self):
        # The ids of the nodes that are closed for a move.
        self.closed = set()

    def check(self, state, events):
        for event in events:
            kind = event.WhichOneof("kind")
            body = getattr(event, kind)
            if kind == "move_planned" and not body.HasField("drained_ms"):
                self._check_budget(state, events)
            elif kind == "drain_started" and body.cause.code == Cause.CONSOLIDATED:
                self.closed.add(body.id)
            elif kind in ("drain_started", "drain_called_off", "node_died"):
                self.closed.discard(body.id)
            elif kind in ("lease_ended", "job_ended") and body.cause.code == Cause.NODE_GONE:
                assert body.cause.behind.code != Cause.CONSOLIDATED, "a move ended running work"
        moving = {id for move in state.moves.values() for id in move.node_ids}
        assert self.closed <= moving, f"{self.closed - moving} are closed, and no move has them"
        for node in map(state.nodes.live.get, self.closed):
            waiting = [each.id for each in _with_use_for(state, node)]
            assert not waiting, f"{waiting} wait while {node.id} is closed for a move"

    def _check_budget(self, state, events):
        # The cluster file may have changed later in the batch.
        if any(event.HasField("spec_applied") for event in events):
            return
        moving = _live(state, (id for move in state.moves.values() for id in move.node_ids))
        replicas = {state.instances.live[node.info.instance_id].replica_id for node in moving}
        is_within = len(moving) <= state.spec.consolidation.max_nodes or len(replicas) == 1
        assert is_within, "moves have passed their budget"


def check_reasons(cluster, at_rest):
    """Check why each node stays, and return the codes that were confirmed."""
    state, confirmed = cluster.state, []
    assert not (at_rest and state.moves), f"the moves {list(state.moves)} never end"
    for node in list(state.nodes.live.values()):
        subject = Subject(SubjectKind.NODE, "", (node.id,))
        assert all(each.detail for each in node_reasons(state, subject, cluster.now_ms))
        judge = _Judge(state, node, cluster.now_ms, at_rest)
        for stay in Survey(state, cluster.now_ms).reasons(node):
            assert getattr(judge, stay.code.lower())(stay), f"{node.id} is not {stay.code}"
            confirmed.append(f"node: {stay.code}")
    return confirmed


class _Judge:
    """Confirms why one node stays: the method named after a code says whether it is true."""

    def __init__(self, state, node, now_ms, at_rest):
        self.state, self.node, self.now_ms, self.at_rest = state, node, now_ms, at_rest
        instance = state.instances.live.get(node.info.instance_id)
        replica = state.replica(instance.replica_id) if instance else []
        self.hosts = _live(state, (each.node_id for each in replica)) or [node]
        self.ids = {host.id for host in self.hosts}
        self.leases = [
            each
            for each in state.leases.values()
            if each.node_id in self.ids and not each.bundle and each.state != "REVOKED"
        ]
        self.groups = [
            group
            for group in state.groups.live.values()
            if any(x.node_id in self.ids and not x.ending for x in group.placed.values())
        ]
        self.in_moves = {id for move in state.moves.values() for id in move.node_ids}

    def not_launched(self, stay):
        return not self.node.info.instance_id

    def min_workers(self, stay):
        name = self.node.info.node_type
        return self._staying(name) - len(self.hosts) < self.state.spec.bounds[name].minimum

    def requested(self, stay):
        shapes = (shape for floor in self.state.floors.values() for shape, _ in floor.shapes)
        return any(Request((shape,)).fits(map(capacity.node_offer, self.hosts)) for shape in shapes)

    def consolidation_off(self, stay):
        return not self.state.spec.consolidation.enabled

    def home_of_work(self, stay):
        if not stay.demands:
            return any(host.pinned for host in self.hosts)
        return all(
            each.home_id in self.ids or each.spec.home_id in self.ids for each in stay.demands
        )

    def unmovable_work(self, stay):
        is_here = all(each in self.leases or each in self.groups for each in stay.work)
        return is_here and not any(map(self._is_plainly_movable, stay.work))

    def work_waits(self, stay):
        offers = [capacity.node_offer(host) for host in self.hosts]
        return all(
            each.unmet and any(Request((shape,)).fits(offers) for shape in each.ask.shapes)
            for each in stay.demands
        )

    def receiving(self, stay):
        moves, ids = (
            self.state.moves.values(),
            {*self.ids, *(x.info.instance_id for x in self.hosts)},
        )
        targets = {each.target_id for move in moves for each in move.destinations}
        return ids & {*targets, *(id for move in moves for id in move.instance_ids)}

    def too_recent(self, stay):
        is_backed_off = any(host.moves_called_off for host in self.hosts)
        return stay.until_ms > self.now_ms and (is_backed_off or not self.at_rest)

    def no_room(self, stay):
        return self._cheapest() in (None, ...)

    def small_saving(self, stay):
        settings, cheapest = self.state.spec.consolidation, self._cheapest()
        is_small = lambda after: (stay.cost - after) * ONE < max(stay.cost * settings.min_saving, 1)  # noqa: E731
        if cheapest is ...:
            return is_small(stay.cost_after)
        return cheapest is not None and is_small(cheapest)

    def move_budget(self, stay):
        return len(self.in_moves) + len(self.hosts) > self.state.spec.consolidation.max_nodes

    def launch_rate(self, stay):
        return any(each.state == "LAUNCHING" for each in self.state.instances.live.values())

    def idle(self, stay):
        return not (self.leases or self.groups)

    def move_due(self, stay):
        return not self.at_rest and self._cheapest() is not None

    def moving(self, stay):
        return self.node.id in self.in_moves

    def draining(self, stay):
        return any(host.drain for host in self.hosts)

    def _is_plainly_movable(self, work):
        demand = work if isinstance(work, Group) else self.state.lease_demand(work.demand_id)
        shapes = work.bundles if isinstance(work, Group) else demand.ask.shapes
        if any(shape.any_of or shape.named_nodes for shape in shapes):
            return False
        if isinstance(demand, Group):
            members = map(self.state.lease_demand, demand.members)
            is_whole = not (demand.has_ending_bundles or demand.accounts)
            return is_whole and demand.preemptible and all(x.preemptible for x in members if x)
        if demand.ask.spread or demand.ask.preferred_node_id:
            return False
        if isinstance(demand, Actor) and demand.spec.replaceable:
            return not demand.ask.accounts
        if isinstance(demand, Backlog) and demand.streaming and work.state == "GRANTED":
            return True
        return isinstance(demand, Actor | Backlog) and demand.preemptible

    def _cheapest(self):
        """Return the least cost of new nodes with which the work fits elsewhere, or None.

        Return `...` where other things than room and price bear on that, or there is too much to
        try. A move fills the nodes that run before it buys, so only equal leases are judged.
        """
        state, spec = self.state, self.state.spec
        asks = [state.lease_demand(each.demand_id).ask for each in self.leases]
        others = [x for x in state.nodes.live.values() if x.id not in self.ids and not x.drain]
        is_plain = not (self.groups or state.moves or state.busy_hold or state.earmarked_instances)
        is_plain &= not (state.back_offs or any(x.could_leave for x in others))
        is_plain &= all(ask.to_place == ask.to_run and not ask.accounts for ask in asks)
        is_plain &= all(self._staying(name) >= each.minimum for name, each in spec.bounds.items())
        if not is_plain or len({ask.to_place for ask in asks}) > 1 or len(asks) > _MOST_TRIED:
            return ...
        leases, groups = list(state.leases.values()), list(state.groups.live.values())
        offers = [capacity.node_offer(node, leases, groups) for node in others]
        shapes, costs = [ask.to_place for ask in asks], []
        existing = Counter(each.node_type.name for each in state.instances.live.values())
        for counts in product(range(len(asks) + 1), repeat=len(spec.node_types)):
            new = [
                x for x, n in zip(spec.node_types, counts, strict=True) for _ in range(n * x.hosts)
            ]
            bought = Counter(each.name for each in new)
            if (new and existing.total() + len(new) > spec.max_workers) or any(
                existing[name] + count > spec.bounds[name].maximum for name, count in bought.items()
            ):
                continue
            if capacity.Copies(shapes).fits(offers + [(x.resources, x.labels) for x in new]):
                costs.append(sum(node_cost(spec, each) for each in new))
        return min(costs, default=None)

    def _staying(self, name):
        state = self.state
        return sum(
            each.node_type.name == name
            and each.state != "STOPPING"
            and each.node_id not in self.in_moves
            and not (each.node_id and state.nodes.live[each.node_id].drain)
            for each in state.instances.live.values()
        )


def _live(state, ids):
    return [state.nodes.live[id] for id in ids if id in state.nodes.live]


def _with_use_for(state, node):
    """Yield the waiting leases that are within their caps, and would fit the empty node."""
    holders = list(state.leases.values()), list(state.groups.live.values())
    for demand in (queue[0] for queue in state.queues.values()):
        if isinstance(demand, Group) or demand.ask.bundle:
            continue
        if brute_force.holds(*capacity.node_offer(node), [demand.ask.to_place]):
            capped = capacity.cap_shortfall(state, demand, capacity.cost(demand), *holders)
            if not capped and capacity.fits_ever(state, Request.of(demand)):
                yield demand
