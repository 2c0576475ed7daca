"""Times `roost simulate` on large workloads, with its start and the reading of its files.

Usage: python -m tests.bench.simulation [ENTRIES [NAME...]]
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.timing import seconds_of

ENTRIES, NODES = 13_000, 1200
GIB = 2**30
# CPUs, GiB and GPUs.
MACHINES = [(64, 256, 2), (96, 384, 8), (104, 512, 2), (96, 768, 8), (32, 128, 4), (16, 128, 1)]


def cluster(nodes, fixed):
    each = nodes // len(MACHINES)
    types = {
        f"t{n}": {
            "resources": {"CPU": cpus, "memory": gib * GIB, "GPU": gpus},
            "min_workers": each if fixed else 0,
            "max_workers": each,
            "price": gpus + cpus / 32,
            "launch_s": 60,
        }
        for n, (cpus, gib, gpus) in enumerate(MACHINES)
    }
    types["head"] = {"resources": {"CPU": 0}}
    return {"max_workers": nodes, "head_node_type": "head", "available_node_types": types}


def workload(entries, times):
    """Return tasks of 100 shapes, one a second. `times` gives each its further keys."""
    rng = random.Random(0)
    shapes = [
        {
            "CPU": rng.choice([2, 4, 6, 8, 12]),
            "memory": rng.choice([4, 8, 16, 24, 32]) * GIB,
            "GPU": rng.choice([0, 0.1, 0.25, 0.3, 0.5, 0.5, 0.8, 1, 1]),
        }
        for _ in range(100)
    ]
    tasks = (
        {"name": f"p{n}", "resources": rng.choice(shapes), "at_s": n, **times(rng)}
        for n in range(entries)
    )
    return {"tasks": list(tasks)}


def cases(entries):
    """Return each case's cluster and workload, by name."""
    nodes = entries * NODES // ENTRIES

    def lasting(share):
        return lambda rng: {"duration_s": rng.randint(1, int(entries * share))}

    return {
        "packing": (cluster(nodes, True), workload(entries, lambda _: {"patience_s": 0})),
        "turnover": (cluster(nodes, True), workload(entries, lasting(1))),
        "overloaded": (cluster(nodes, True), workload(entries, lasting(20))),
        "autoscaled": (cluster(nodes, False), workload(entries, lasting(2))),
        "preemptible": (
            cluster(nodes, False),
            workload(entries, lambda rng: {**lasting(2)(rng), "preemptible": True}),
        ),
    }


def measure(name, *contents):
    with tempfile.TemporaryDirectory() as folder:
        *files, output = (Path(folder, each) for each in ("c.yaml", "w.yaml", "out.json"))
        for file, content in zip(files, contents, strict=True):
            file.write_text(json.dumps(content))
        command = [sys.executable, "-m", "roost_cli", "simulate", *files, "--json"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        seconds = seconds_of(lambda: output.write_bytes(subprocess.check_output(command)))
        cpu_s = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
        answer = json.loads(output.read_bytes())
    print(
        f"{name}: {len(answer['runs']):,} runs on {len(answer['nodes']) - 1:,} workers "
        f"in {seconds:.1f} s ({cpu_s:.1f} s of CPU)",
        flush=True,
    )


if __name__ == "__main__":
    for name, files in cases(int(sys.argv[1]) if sys.argv[1:] else ENTRIES).items():
        if name in sys.argv[2:] or not sys.argv[2:]:
            measure(name, *files)
