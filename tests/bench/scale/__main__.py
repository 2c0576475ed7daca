"""Measures a large cluster, and one a tenth of its size: `python -m tests.bench.scale`."""

import argparse
import sys

import structlog

from tests.bench.scale.run import measure
from tests.bench.scale.table import markdown
from tests.bench.scale.workload import Size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000, help="a multiple of 200")
    parser.add_argument("--span-s", type=float, default=5, help="how long a steady phase lasts")
    options = parser.parse_args()
    if options.nodes <= 0 or options.nodes % 200:
        parser.error("--nodes must be a multiple of 200")
    # Each raylet would say that it has lost the leader.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    runs = []
    for size in (Size(options.nodes // 10), Size(options.nodes)):
        work = f"{size.actors:,} actors, {size.groups:,} groups, {size.tasks:,} tasks"
        print(f"{size.nodes:,} nodes, {work}", file=sys.stderr)
        runs.append(measure(size, options.span_s))
    print(markdown(*runs))


if __name__ == "__main__":
    main()
