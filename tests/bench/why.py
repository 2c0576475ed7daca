"""Measures the CPU time of the reasons, a status and an autoscaler's round on large states.

Usage: python -m tests.bench.why [NODES]

It runs at that size and at a tenth of it. No service is started.
"""

import gc
import sys
import time

from roost.core.autoscale.propose import propose
from roost.core.decide import review
from roost.core.views.answers import StateReader
from tests.unit.core.large_clusters import situations

COLUMNS = ["why ID", "why", "review", "status", "round"]


def least_cpu_ms(action):
    """Return the least CPU time of three tries.

    Later tries reuse nothing of the first except its verdicts and logged reasons.
    """

    def once():
        started = time.process_time()
        action()
        return time.process_time() - started

    return 1000 * min(once() for _ in range(3))


def measure(build):
    state = build().state
    # As in the services, a collection does not walk the whole state.
    gc.freeze()
    youngest = max((queue[-1] for queue in state.queues.values()), key=lambda each: each.age)
    actions = [
        lambda: StateReader(state, 0).why(youngest.id),
        lambda: StateReader(state, 0).why(""),
        lambda: review(state, 0),
        lambda: StateReader(state, 0).status(),
        lambda: propose(state, 0),
    ]
    found = [least_cpu_ms(action) for action in actions]
    gc.unfreeze()
    return found


def main(nodes):
    print(f"ms of CPU at {nodes // 10:,} / {nodes:,} nodes")
    print(f"{'':20}", *(f"{name:>11}" for name in COLUMNS))
    for name, build in situations(nodes).items():
        pairs = zip(measure(situations(nodes // 10)[name]), measure(build), strict=True)
        print(f"{name:20}", *(f"{small:5.0f} /{large:4.0f}" for small, large in pairs), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
