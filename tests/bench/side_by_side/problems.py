"""Seeded problems for both planners, in plain numbers."""

import random
from collections import Counter
from typing import NamedTuple

from tests.bench.planner import GIB, MACHINES

SHAPES = 8
# Far more than any plan needs.
MAX_WORKERS = 100_000
OFFERS = {
    name: {"CPU": cpus, "memory": gib * GIB} | ({"GPU": gpus} if gpus else {})
    for name, (cpus, gib, gpus, _) in MACHINES.items()
}
PRICES = {name: price for name, (*_, price) in MACHINES.items()}


class Node(NamedTuple):
    """A running node, and its free resources."""

    node_type: str
    free: dict[str, int]


class Problem(NamedTuple):
    """The running nodes, and the work that waits."""

    nodes: list[Node]
    # Shapes, and how many of each wait.
    demands: list[tuple[dict[str, int], int]]


class Plan(NamedTuple):
    """One planner's answer to a problem, and how long it took."""

    seconds: float
    launched: Counter[str]
    unplaced: int


def problem(seed, demands, nodes):
    """Return eight shapes, a quarter with GPUs, and nodes with up to half of each resource free."""
    rng, shapes = random.Random(seed), []
    while len(shapes) < SHAPES:
        if (shape := _shape(rng)) not in shapes:
            shapes.append(shape)
    weights = [rng.random() for _ in shapes]
    counts = Counter(rng.choices(range(SHAPES), weights, k=demands))
    running = [_node(rng, name) for name in rng.choices(list(OFFERS), k=nodes)]
    return Problem(running, [(shapes[index], count) for index, count in sorted(counts.items())])


def price_per_hour(launched):
    return sum(PRICES[name] * count for name, count in launched.items())


def _shape(rng):
    cpus = rng.choice([1, 1, 2, 2, 3, 4, 6, 8])
    shape = {"CPU": cpus, "memory": cpus * rng.choice([1, 2, 2, 4, 4, 8]) * GIB}
    return shape | ({"GPU": rng.choice([1, 1, 1, 2, 4])} if rng.random() < 0.25 else {})


def _node(rng, name):
    free = {}
    for resource, amount in OFFERS[name].items():
        step = GIB if resource == "memory" else 1
        free[resource] = rng.randrange(0, amount // 2 + 1, step)
    return Node(name, free)
