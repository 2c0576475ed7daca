"""Measures how many GPUs the scheduler allocates on Alibaba's traces, and what a placement costs.

Usage: python -m tests.bench.packing FOLDER [SEED...]

The folder has `openb_node_list_gpu_node.csv` and some `openb_pod_list_*.csv`, from `data/csv` of
https://github.com/hkust-adsl/kubernetes-scheduler-simulator. As in its paper, pods come in random
order until they have asked for as many GPUs as there are. None ends, and none waits. The nodes join
type by type for an even seed, and in random order for an odd one.
"""

import csv
import random
import statistics
import sys
import time
from pathlib import Path

from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape
from tests.virtual.bare_cluster import BareCluster


def rows_of(file):
    with open(file, newline="") as lines:
        return list(csv.DictReader(lines))


def resources(row, gpus):
    memory = int(row["memory_mib"]) * 2**20
    return {"CPU": int(row["cpu_milli"]) / 1000, "memory": memory, "GPU": gpus}


def shape_of(pod):
    needs = resources(pod, int(pod["num_gpu"]) * int(pod["gpu_milli"]) / 1000)
    models = pod.get("gpu_spec", "").replace("|", ",")
    return Shape.parse(needs, {"model": f"in({models})"} if models else None)


def measure(machines, shapes, seed):
    """Return the percentage of the GPUs allocated, and the seconds of CPU for a placement."""
    nodes = [(resources(row, int(row["gpu"])), {"model": row["model"]}) for row in machines]
    if seed % 2:
        random.Random(seed).shuffle(nodes)
    else:
        nodes.sort(key=repr)
    cluster, left = BareCluster(nodes), sum(has["GPU"] for has, _ in nodes) * ONE
    rng, shapes = random.Random(seed), list(shapes)
    rng.shuffle(shapes)
    started = time.process_time()
    while True:
        shape = shapes[cluster.asked] if cluster.asked < len(shapes) else rng.choice(shapes)
        if (left := left - shape.amount("GPU")) < 0:
            return cluster.allocated("GPU"), (time.process_time() - started) / cluster.asked
        cluster.place(shape)


def main(folder, seeds):
    nodes, traces = folder / "openb_node_list_gpu_node.csv", folder.glob("openb_pod_list_*.csv")
    if not nodes.exists():
        sys.exit(f"{folder} has no {nodes.name}")
    for trace in sorted(traces):
        shapes = [shape_of(pod) for pod in rows_of(trace)]
        runs = [measure(rows_of(nodes), shapes, seed) for seed in seeds]
        allocated, costs_s = zip(*runs, strict=True)
        print(
            f"{trace.stem.removeprefix('openb_pod_list_')}: {statistics.mean(allocated):.2f}% "
            f"({min(allocated):.2f} to {max(allocated):.2f}), "
            f"{1e6 * statistics.mean(costs_s):.0f} µs of CPU for a placement",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]] or range(4))
    else:
        print(f"Skipped, as no folder of traces was given.\n{__doc__}")
