"""Measures memory as an array crosses nodes, and over a million tasks.

Run it as `python -m tests.bench.objects`.

Memory is the private memory of every process of the cluster, this driver included, plus every file
in the nodes' stores. Linux only.
"""

import contextlib
import threading
import time
from pathlib import Path

import numpy
import psutil

import roost
from tests.support.driving import cluster_of, driving, stored_blobs
from tests.support.sandbox import Cluster

ARRAY_BYTES = 10**9
TASKS = 1_000_000
WINDOW = 10_000
MB = 10**6


@roost.remote(resources={"producer": 1})
def make(size_bytes):
    return numpy.ones(size_bytes, numpy.uint8)


@roost.remote(resources={"reader": 1})
def total(array):
    return int(array.sum(dtype=numpy.uint64))


@roost.remote
def short():
    return 1


def private_bytes(process):
    """Return the process's anonymous memory.

    Mapped blobs are counted as the store's files instead.
    """
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return 0


def memory_bytes(cluster, processes):
    stored = 0
    for path in stored_blobs(cluster):
        with contextlib.suppress(OSError):
            stored += path.stat().st_blocks * 512
    return stored + sum(map(private_bytes, processes))


def peak_bytes(cluster, action):
    """Return how far memory rises while `action` runs, sampled every 2 ms."""
    processes, done = [psutil.Process(), *cluster.processes()], threading.Event()
    samples = [memory_bytes(cluster, processes)]

    def sample():
        while not done.wait(0.002):
            samples.append(memory_bytes(cluster, processes))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]


def cross(size_bytes):
    """Return the seconds from an array being stored on one node to its sum on another."""
    made = make.remote(size_bytes)
    roost.wait([made], fetch_local=False)
    began = time.perf_counter()
    assert roost.get(total.remote(made)) == size_bytes
    return time.perf_counter() - began


def array_figures(cluster):
    # The workers now exist, with NumPy loaded.
    cross(MB)
    show("1 GB array: seconds to cross and be summed", cross(ARRAY_BYTES))
    while stored_blobs(cluster):
        time.sleep(0.01)
    peak = peak_bytes(cluster, lambda: cross(ARRAY_BYTES))
    show("1 GB array: peak memory, in copies", peak / ARRAY_BYTES)


def task_figures(cluster):
    """Show memory as the tasks run. Results are dropped, but the last of each window is awaited."""
    for done in range(WINDOW, TASKS + 1, WINDOW):
        for _ in range(WINDOW - 1):
            short.remote()
        roost.get(short.remote())
        if done % (TASKS // 10) == 0:
            processes = [psutil.Process(), *cluster.processes()]
            show(f"memory after {done:,} tasks, MB", memory_bytes(cluster, processes) / MB)


def show(name, figure):
    print(f"{name:44}{figure:10,.2f}", flush=True)


def main():
    nodes = {name: {"CPU": 1, name: 1} for name in ("producer", "reader")}
    with contextlib.closing(Cluster()) as cluster:
        cluster.up(cluster_of({"CPU": 0}, **nodes), env={"ROOST_OBJECT_STORE_MEMORY": "2G"})
        with driving(cluster):
            array_figures(cluster)
            task_figures(cluster)


if __name__ == "__main__":
    main()
