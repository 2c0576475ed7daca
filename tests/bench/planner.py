"""Measures how far the planner's price is from the best possible, and how long planning takes.

Usage: python -m tests.bench.planner
"""

import random
import statistics
import time

from roost.core.autoscale.propose import propose
from roost.core.decide import decide
from roost.core.model.quantities import ONE, to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import MICROS, ClusterSpec, NodeType
from roost.core.model.workload import WorkloadTasks
from roost.core.plan.highs import LinearProgram
from roost.core.state.cluster import State
from roost.core.views.preview import preview
from roost.internal import reports_pb2 as reports
from roost.internal import types_pb2 as types
from roost.internal.calls_pb2 import Call

GIB = 2**30
# CPUs, GiB, GPUs, and AWS's hourly on-demand price in us-east-1.
MACHINES = {
    "c5.xlarge": (4, 8, 0, 0.17),
    "c5.4xlarge": (16, 32, 0, 0.68),
    "c5.9xlarge": (36, 72, 0, 1.53),
    "m5.large": (2, 8, 0, 0.096),
    "m5.2xlarge": (8, 32, 0, 0.384),
    "m5.8xlarge": (32, 128, 0, 1.536),
    "r5.xlarge": (4, 32, 0, 0.252),
    "r5.4xlarge": (16, 128, 0, 1.008),
    "g5.xlarge": (4, 16, 1, 1.006),
    "g5.4xlarge": (16, 64, 1, 1.624),
    "g5.12xlarge": (48, 192, 4, 5.672),
    "g5.48xlarge": (192, 768, 8, 16.288),
}


def cluster(names):
    node_types = [NodeType("head")]
    for name in names:
        cpus, gib, gpus, price = MACHINES[name]
        resources = to_amounts({"CPU": cpus, "memory": gib * GIB, "GPU": gpus})
        price_micros = round(price * MICROS)
        node_types.append(NodeType(name, resources, max_workers=10**7, price_micros=price_micros))
    return ClusterSpec("bench", "head", tuple(node_types), 10**7)


def workload(rng, spec, demands, shapes):
    """Return tasks of random shapes that each fit some type, `demands` of them in all."""
    drawn = []
    while len(drawn) < shapes:
        cpus = rng.choice([1, 2, 3, 4, 6, 8])
        gib, gpus = cpus * rng.choice([1, 2, 4, 8]), rng.choice([0, 0, 0, 0, 1, 2, 4])
        shape = Shape.parse({"CPU": cpus, "memory": gib * GIB, "GPU": gpus})
        if shape not in drawn and any(holds_one(t, shape) for t in spec.node_types):
            drawn.append(shape)
    weights = [rng.random() for _ in drawn]
    counts = [max(round(demands * weight / sum(weights)), 1) for weight in weights]
    return [WorkloadTasks(f"t{n}", *pair) for n, pair in enumerate(zip(drawn, counts, strict=True))]


def holds_one(node_type, shape):
    return all(node_type.resources.get(name, 0) >= units for name, units in shape.amounts)


def patterns(free, tasks):
    """Yield every way to fill a node, as a count of each shape. The last takes all that it can."""
    (_, shape, count), *rest = tasks
    most = min(count, *(free.get(name, 0) // units for name, units in shape.amounts))
    for taken in range(0 if rest else most, most + 1):
        left = {name: units - taken * shape.amount(name) for name, units in free.items()}
        yield from ((taken, *more) for more in (patterns(left, rest) if rest else [()]))


def optimum(spec, tasks):
    """Return the lowest possible price, by an integer program over all patterns.

    It shares only the HiGHS solver with the planner.
    """
    model = LinearProgram(mip_rel_gap=0.0)
    rows = [model.row(low=each.times) for each in tasks]
    prices = []
    for node_type in spec.node_types[1:]:
        nodes = model.row(high=0)
        prices.append((model.column(node_type.price_micros, {nodes: -1}, integer=True), node_type))
        for pattern in patterns(node_type.resources, tasks):
            model.column(0, dict(zip(rows, pattern, strict=True)) | {nodes: 1}, integer=True)
    values = model.solve()
    return sum(round(values[column]) * node_type.price_micros for column, node_type in prices)


def price():
    ratios, seconds = [], []
    for seed in range(60):
        rng = random.Random(seed)
        # The largest machine has too many patterns to list.
        spec = cluster(rng.sample(list(MACHINES)[:-1], rng.randint(4, 8)))
        tasks = workload(rng, spec, rng.randint(20, 200), rng.randint(3, 5))
        started = time.perf_counter()
        planned = preview(spec, tasks)
        seconds.append(time.perf_counter() - started)
        ratios.append(planned.price_micros / optimum(spec, tasks) - 1)
    print(
        f"{len(ratios)} small plans: over the optimum by {statistics.mean(ratios):.2%} on average "
        f"and {max(ratios):.2%} at worst; median {statistics.median(seconds):.2f} s, "
        f"slowest {max(seconds):.2f} s"
    )


def busy_cluster(rng, spec, tasks):
    """Return a state with 1,000 nodes that are less than half free, and a backlog of each shape."""
    state = State()
    nodes = [types.NodeInfo(id="head", head=True)]
    for number in range(1000):
        whole = rng.choice(spec.node_types[1:]).resources
        free = {name: int(units * rng.random() / 2) // ONE * ONE for name, units in whole.items()}
        nodes.append(types.NodeInfo(id=f"n{number}", resources=free))
    joins = [reports.Report(node=reports.NodeReport(info=info, number=1)) for info in nodes]
    job = Call(start_job=types.JobSpec(id="job", home_id="head"))
    backlogs = [
        reports.Backlog(
            id=name, task_class=types.TaskClass(job_id="job", shape=shape.to_proto()), wanted=count
        )
        for name, shape, count in tasks
    ]
    report = reports.NodeReport(info=nodes[0], number=2, backlogs=backlogs, drivers=["job"])
    decide(state, [Call(apply_spec=spec.to_proto()), *joins, job, reports.Report(node=report)], 0)
    return state


def speed(demands):
    spec, seconds = cluster(MACHINES), []
    for seed in range(10):
        rng = random.Random(seed)
        state = busy_cluster(rng, spec, workload(rng, spec, demands, 8))
        started = time.perf_counter()
        launches = propose(state, 0).proposal.launches
        seconds.append(time.perf_counter() - started)
        assert launches
    print(
        f"{demands:,} demands of 8 shapes, 12 types, 1,000 nodes: "
        f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"
    )


if __name__ == "__main__":
    speed(10_000)
    speed(1_000_000)
    price()
