"""One round of Roost's autoscaler: `propose`, on the state that it would have folded."""

import time
from collections import Counter

from roost.core.autoscale.propose import propose
from roost.core.fold.turn import Turn
from roost.core.model.quantities import ONE, to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import MICROS, ClusterSpec, NodeType
from roost.core.plan.forecast import Forecast
from roost.core.plan.inputs import planning_inputs
from roost.core.plan.planner import plan_cheapest
from roost.core.state.cluster import State
from roost.internal.events_pb2 import Event
from tests.bench.side_by_side.problems import MAX_WORKERS, OFFERS, PRICES, Plan


def plan(problem):
    """Time one round of planning.

    No scheduler has run on the state, so the planner must also fit work on the running nodes, as
    Ray's does.
    """
    state = State()
    turn = Turn(state, 0)
    for event in _events(problem):
        turn.emit(event)
    started = time.perf_counter()
    advice = propose(state, 0)
    seconds = time.perf_counter() - started
    launched = Counter(launch.node_type for launch in advice.proposal.launches)
    # The launches that the rate limit puts off are part of the plan.
    for planned_launch in advice.planned_launches:
        launched[planned_launch.node_type] += planned_launch.nodes
    return Plan(seconds, launched, _unplaced(state))


def _events(problem):
    workers = (
        NodeType(name, to_amounts(offer), max_workers=MAX_WORKERS, price_micros=_micros(name))
        for name, offer in OFFERS.items()
    )
    spec = ClusterSpec("bench", "head", (NodeType("head"), *workers), MAX_WORKERS)
    yield Event(spec_applied=spec.to_proto())
    yield Event(node_joined={"id": "head", "head": True, "node_type": "head"})
    yield Event(job_started={"id": "job", "home_id": "head"})
    for number, node in enumerate(problem.nodes, start=1):
        yield from _busy_node(number, node)
    for number, (shape, count) in enumerate(problem.demands):
        yield _backlog(f"waiting{number}", shape, count)


def _micros(name):
    return round(PRICES[name] * MICROS)


def _busy_node(number, node):
    """Yield the events of a launched node, with one task that takes all that is not free."""
    id, offer = f"n{number}", OFFERS[node.node_type]
    used = {name: amount - node.free[name] for name, amount in offer.items()}
    gpus = [{"resource": "GPU", "index": n, "units": ONE} for n in range(used.get("GPU", 0))]
    typed = {"id": id, "node_type": node.node_type}
    yield Event(instance_launched={**typed, "replica_id": id})
    yield Event(node_joined={**typed, "instance_id": id, "resources": to_amounts(offer)})
    yield _backlog(f"on-{id}", used, 1)
    lease = {"id": number, "demand_id": f"on-{id}", "node_id": id, "devices": gpus}
    yield Event(lease_granted=lease)


def _backlog(id, shape, count):
    task_class = {"job_id": "job", "shape": Shape.parse(shape).to_proto()}
    backlog = {"id": id, "home_id": "head", "task_class": task_class, "wanted": count}
    return Event(backlog_changed=backlog)


def _unplaced(state):
    """Count the demands that the plan leaves out. A proposal omits that, so this plans again."""
    return sum(Forecast(state, 0, planning_inputs(state, {}), plan_cheapest).now.plan.unassigned)
