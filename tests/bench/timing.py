"""Stopwatches for the benchmarks."""

import time


def seconds_of(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def cpu_s(process):
    """Return the CPU time that a process has used, by its CPU clock.

    /proc counts in ticks of 10 ms, which is too coarse for a phase of 40 ms.
    """
    return time.clock_gettime(~process.pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
