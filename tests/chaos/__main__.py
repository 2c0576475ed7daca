"""Runs a long series of faults, each followed by every check.

A seed fixes the series but not the timing of real processes, so a failed run keeps its logs.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from tests.chaos.faults import FAULTS
from tests.chaos.series import run_cluster, series

# Each cluster has a process of its own, so neither the checks nor memory grow with the series.
FAULTS_PER_CLUSTER = 50


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="KIND", help="in this order")
    parser.add_argument("--jobs", type=int, default=2, help="how many clusters run at once")
    options = parser.parse_args()
    if options.faults < 1 or options.jobs < 1:
        parser.error("--faults and --jobs must be at least 1")
    print(f"seed {options.seed}", flush=True)
    names = options.only or series(random.Random(options.seed), options.faults)
    faults, checked, failures, began_s = Counter(), Counter(), [], time.monotonic()
    for logs, outcome in _run_clusters(options.seed, names, options.jobs):
        faults += outcome.faults
        checked += outcome.checked
        if outcome.failed:
            failures.append(f"failed with --seed {options.seed}; the logs are in {logs}")
    for name, count in (*sorted(faults.items()), *checked.items()):
        print(f"{count:6} {name}")
    print(f"{faults.total()} faults passed in {time.monotonic() - began_s:.0f} s")
    sys.exit("\n".join(failures) or None)


def _run_clusters(seed, names, jobs):
    """Share the faults among clusters, and yield each one's folder for logs and its outcome."""
    pool, runs = ProcessPoolExecutor(jobs, max_tasks_per_child=1), {}
    shares = [
        names[at : at + FAULTS_PER_CLUSTER] for at in range(0, len(names), FAULTS_PER_CLUSTER)
    ]
    with pool:
        for number, share in enumerate(shares):
            # The pool would start a queued cluster even after Ctrl-C, so none is queued.
            if len(runs) == jobs:
                done, _ = wait(runs, return_when=FIRST_COMPLETED)
                for run in done:
                    yield runs.pop(run), run.result()
            logs = Path(tempfile.gettempdir(), f"roost-chaos-{seed}-{number}")
            runs[pool.submit(run_cluster, seed, number, share, logs)] = logs
        for run, logs in runs.items():
            yield logs, run.result()


if __name__ == "__main__":
    main()
