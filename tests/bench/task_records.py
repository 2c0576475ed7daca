"""Measures how soon a large job's few failures show: `python -m tests.bench.task_records`.

Ten of a million tasks raise. Thousands more fail of one of them, and thousands are cancelled. The
command must list all ten first, straight after the last result and again after the job has ended.
"""

import argparse
import contextlib
import time

import psutil

import roost
from tests.bench.timing import cpu_s
from tests.support.driving import cluster_of, driving, node_id, raylet_pid
from tests.support.sandbox import Cluster

FAILURES = 10
# One task in this many fails of the first failure, and as many are cancelled.
OTHERS_ONE_IN = 200
WAVE = 50_000


def measure(count):
    """Return the figures by name."""
    every = count // FAILURES

    @roost.remote
    def parse(row):
        if row % every == every // 2:
            raise ValueError(f"bad row {row}")

    with contextlib.closing(Cluster()) as cluster:
        cluster.up(cluster_of({"CPU": 2}))
        with driving(cluster, log_to_driver=False):
            job = roost.get_runtime_context().get_job_id()
            raylet = psutil.Process(raylet_pid(cluster, node_id()))
            began_s, began_cpu_s = time.perf_counter(), cpu_s(raylet)
            first_failure = None
            for start in range(0, count, WAVE):
                refs = [parse.remote(row) for row in range(start, min(start + WAVE, count))]
                if start <= every // 2 < start + WAVE:
                    first_failure = refs[every // 2 - start]
                roost.wait(refs, num_returns=len(refs))
            figures = {
                "tasks_per_s": count / (time.perf_counter() - began_s),
                "raylet_us_per_task": 1e6 * (cpu_s(raylet) - began_cpu_s) / count,
            }
            others = count // OTHERS_ONE_IN
            refs = [parse.remote(first_failure) for _ in range(others)]
            refs += [parse.options(resources={"none": 1}).remote(0) for _ in range(others)]
            for ref in refs[others:]:
                roost.cancel(ref)
            roost.wait(refs, num_returns=len(refs))
            expected = count - FAILURES, FAILURES + others, others
            figures["roost_tasks_at_once_ms"] = listing_ms(cluster, job, expected)
        figures["roost_tasks_afterwards_ms"] = listing_ms(cluster, job, expected)
    return figures


def listing_ms(cluster, job, expected):
    """Return how long `roost tasks` takes, with its own start, and check what it shows."""
    began_s = time.perf_counter()
    found = cluster.json("tasks", job)
    took_s = time.perf_counter() - began_s
    (row,) = found["summary"]
    assert (row["finished"], row["failed"], row["cancelled"]) == expected, row
    errors = {task["error"] for task in found["tasks"][:FAILURES] if task["cause"] == "EXCEPTION"}
    assert len(errors) == FAILURES, errors
    return 1000 * took_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", nargs="?", type=int, default=1_000_000, help="a multiple of 10")
    for name, figure in measure(parser.parse_args().count).items():
        print(f"{name:28}{figure:12,.1f}")


if __name__ == "__main__":
    main()
