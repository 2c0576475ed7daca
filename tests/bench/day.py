"""The bill for a simulated day of bursty, preemptible work, beside a lower bound.

Usage: python -m tests.bench.day [SEED...]

Times are virtual, so the figures are the same on any machine. docs/performance.md has them.
"""

import math
import random
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from roost.core.fit.resources import copies, fill
from roost.core.model.quantities import to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import MICROS, ClusterSpec, ConsolidationSpec, NodeType
from roost.core.model.workload import TimedEntry, WorkloadJob, WorkloadTasks
from roost.core.plan.caps import empty_resources
from roost.core.plan.highs import LinearProgram
from roost.simulation.timed_work import simulate

GIB, MINUTE_MS, HOUR_MS = 2**30, 60_000, 3_600_000
BURSTS = 48
# CPUs, GiB, GPUs, the price for an hour, and the seconds to launch. They follow EC2's m6i.2xlarge,
# c6i.8xlarge, r6i.4xlarge, g5.2xlarge and g5.12xlarge.
MACHINES = {
    "general": (8, 32, 0, 0.384, 60),
    "compute": (32, 64, 0, 1.36, 60),
    "memory": (16, 128, 0, 1.008, 60),
    "gpu-1": (8, 32, 1, 1.212, 120),
    "gpu-4": (48, 192, 4, 5.672, 120),
}


class Kind(NamedTuple):
    """A kind of job: how common it is, what each task needs, and how many run for how long."""

    weight: int
    needs: tuple[float, float, float]
    tasks: tuple[int, int]
    median_minutes: int


KINDS = {
    "etl": Kind(5, (2, 6, 0), (16, 64), 20),
    "features": Kind(3, (4, 28, 0), (4, 24), 40),
    "backtest": Kind(3, (10, 16, 0), (4, 24), 45),
    "inference": Kind(3, (3, 12, 0.5), (4, 24), 30),
    "sweep": Kind(3, (6, 24, 1), (4, 16), 60),
    "training": Kind(1, (16, 64, 2), (1, 4), 180),
}


def _amounts(cpus, gib, gpus):
    return {"CPU": cpus, "memory": gib * GIB} | ({"GPU": gpus} if gpus else {})


SHAPES = {name: Shape.parse(_amounts(*kind.needs)) for name, kind in KINDS.items()}
TYPES = [
    NodeType(name, to_amounts(_amounts(*size)), max_workers=500, price_micros=round(price * MICROS))
    for name, (*size, price, _) in MACHINES.items()
]


def day(seed, bursts=BURSTS):
    """Return jobs that arrive at random, three times as often at 14:00 as at 02:00.

    A job's tasks arrive together. Their lengths are log-normal, so each job has stragglers.
    """
    rng, entries = random.Random(seed), []
    while len(entries) < bursts:
        hour = rng.uniform(0, 24)
        if rng.uniform(0, 3) > 2 + math.cos((hour - 14) / 12 * math.pi):
            continue
        (name,) = rng.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
        kind = KINDS[name]
        minutes = [
            min(kind.median_minutes * rng.lognormvariate(0, 0.8), 8 * 60)
            for _ in range(rng.randint(*kind.tasks))
        ]
        entry = TimedEntry(
            WorkloadTasks(name, SHAPES[name], len(minutes)),
            WorkloadJob(f"{name}-{len(entries)}", "default"),
            at_ms=round(hour * HOUR_MS),
            durations_ms=tuple(round(each * MINUTE_MS) for each in minutes),
        )
        entries.append(entry._replace(preemptible=True, resumes=True))
    return sorted(entries, key=lambda entry: entry.at_ms)


def run(entries, consolidation):
    """Return the outcome of a day. No step is left out to save time, as `roost simulate` may."""
    spec = ClusterSpec("day", "head", (NodeType("head"), *TYPES), max_workers=500)
    spec = replace(spec, consolidation=consolidation)
    launch_ms = {name: machine[-1] * 1000 for name, machine in MACHINES.items()}
    return simulate(spec, entries, launch_ms, paced=False)


def lower_bound(entries):
    """Return the bill if each moment had just the cheapest nodes that hold its tasks.

    Here every task starts as it arrives, nodes come and go at once, and moving is free.
    """
    changes = {}
    for entry in entries:
        for index in range(entry.work.times):
            changes.setdefault(entry.at_ms, Counter())[entry.work.name] += 1
            ends_ms = entry.at_ms + entry.duration_ms(index)
            changes.setdefault(ends_ms, Counter())[entry.work.name] -= 1
    running, total = Counter(), 0.0
    for start_ms, end_ms in pairwise(sorted(changes)):
        running.update(changes[start_ms])
        total += cheapest_price(tuple(running[name] for name in KINDS)) * (end_ms - start_ms)
    return total / HOUR_MS


@cache
def cheapest_price(counts):
    """Return the least price for an hour of nodes that hold so many tasks of each kind.

    It is exact: an integer program, solved to the end, over every way to fill a node.
    """
    model, prices = LinearProgram(mip_rel_gap=0.0), []
    for count in counts:
        model.row(low=count)
    for node_type in TYPES:
        for pattern in _undominated(
            {tuple(map(min, p, counts)) for p in _patterns(node_type.name)}
        ):
            prices.append(node_type.price_micros / MICROS)
            model.column(prices[-1], dict(enumerate(pattern)), integer=True)
    return sum(price * round(nodes) for price, nodes in zip(prices, model.solve(), strict=True))


@cache
def _patterns(name):
    """Return each way to fill a node of a type, as a count for each kind.

    The only share of a GPU is a half, so the order in which they are put there loses none.
    """
    (node_type,) = (each for each in TYPES if each.name == name)
    filled = [((), empty_resources(node_type))]
    for shape in SHAPES.values():
        before, filled = filled, []
        for pattern, free in before:
            filled.append(((*pattern, 0), free))
            for count in range(1, copies(free, shape) + 1):
                fill(left := free.copy(), shape, count)
                filled.append(((*pattern, count), left))
    return [p for p, free in filled if not any(copies(free, shape) for shape in SHAPES.values())]


def _undominated(patterns):
    """Return the patterns that are not just another with one task less."""
    more = lambda p: ((*p[:at], p[at] + 1, *p[at + 1 :]) for at in range(len(p)))  # noqa: E731
    return sorted(p for p in patterns if patterns.isdisjoint(more(p)))


def line(outcome, bound):
    bill, waits = outcome.bill.total.cost, outcome.waits()
    emptied = sum(each.emptied for each in outcome.nodes)
    reruns = [each.start_ms - each.arrived_ms for each in outcome.runs if each.is_rerun]
    return (
        f"${bill:,.2f}, {bill / bound - 1:.1%} over the bound; {len(outcome.nodes) - 1} launches; "
        f"{emptied} nodes emptied; {len(reruns)} tasks moved, after at most "
        f"{max(reruns, default=0) / 1000:.0f} s; waits of {waits.mean_ms / 1000:.0f} s in the "
        f"mean and {waits.p95_ms / 1000:.0f} s at the 95th percentile"
    )


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or (1, 2, 3, 4)):
        entries = day(seed)
        bound, tasks = lower_bound(entries), sum(entry.work.times for entry in entries)
        print(f"seed {seed}: {tasks:,} tasks, and a bound of ${bound:,.2f}", flush=True)
        for name, is_on in (("without", False), ("with", True)):
            outcome = run(entries, ConsolidationSpec(enabled=is_on))
            print(f"  {name}: {line(outcome, bound)}", flush=True)
