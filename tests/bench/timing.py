"""A stopwatch for the benchmarks."""

import time


def seconds_of(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started
