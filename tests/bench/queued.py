"""Measures a million tasks queued by one driver on a real raylet: `python -m tests.bench.queued`.

An actor holds every CPU while the driver queues its tasks and asks why the last one waits. Then the
tasks run, or are cancelled, or the driver is killed. A second driver pings the raylet throughout.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

import roost
from roost import protocol
from roost.sdk.client import runtime
from tests.bench.timing import cpu_s, seconds_of
from tests.support.driving import cluster_of, driving, is_all_free, node_id, raylet_pid
from tests.support.sandbox import Cluster
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
ENDINGS = ("run", "cancel", "kill")
CPUS = 2
PING_EVERY_S = 0.02
IDLE_SHARE = 0.1


def measure(count, endings=ENDINGS):
    """Return the figures by name. Costs are the CPU time and memory of the raylet or the driver."""
    figures = {}
    for ending in endings:
        found = queue_and_end(count, ending)
        found["longest_pause_ms"] = max(
            found["longest_pause_ms"], figures.get("longest_pause_ms", 0)
        )
        figures |= found
    return figures


def queue_and_end(count, ending):
    with contextlib.closing(Cluster()) as cluster:
        cluster.up(cluster_of({"CPU": CPUS}))
        with driving(cluster), pinging() as pauses_s:
            node = node_id()
            raylet = psutil.Process(raylet_pid(cluster, node))
            command = sys.executable, "-m", __spec__.name, "--drive", ending, count
            driver = cluster.spawn(*command, stdin=subprocess.PIPE, stderr=None, cwd=ROOT)
            figures = json.loads(driver.stdout.readline())
            began_s, empty_bytes = cpu_s(raylet), raylet.memory_info().rss
            figures |= next_step(driver)
            figures["raylet_queue_us"] = 1e6 * (cpu_s(raylet) - began_s) / count
            figures["raylet_bytes_per_task"] = (raylet.memory_info().rss - empty_bytes) / count
            figures |= next_step(driver)
            figures["roost_why_ms"] = 1000 * seconds_of(lambda: cluster.json("why"))
            began_s = cpu_s(raylet)
            if ending == "kill":
                driver.kill()
                wait_until(is_all_free, timeout_s=600)
            else:
                figures |= next_step(driver)
            until_idle(raylet)
            figures[f"raylet_{ending}_us"] = 1e6 * (cpu_s(raylet) - began_s) / count
            # A raylet that missed its heartbeats would have been declared dead.
            assert [each["NodeID"] for each in roost.nodes() if each["Alive"]] == [node]
        return figures | {"longest_pause_ms": 1000 * max(pauses_s)}


def next_step(driver):
    print(file=driver.stdin, flush=True)
    return json.loads(driver.stdout.readline())


@contextlib.contextmanager
def pinging():
    """Ping the raylet throughout the block, and yield the list of the seconds that each took."""
    pauses_s, over = [], threading.Event()

    def ping_until_over():
        while not over.wait(PING_EVERY_S):
            pauses_s.append(seconds_of(ping))

    pinger = threading.Thread(target=ping_until_over)
    pinger.start()
    try:
        yield pauses_s
    finally:
        over.set()
        pinger.join()


def drive(ending, count):
    """Act as the measured driver, in a process of its own.

    Each line on stdin starts the next step.
    """

    @roost.remote
    def echo(number):
        return number

    @roost.remote(num_cpus=CPUS)
    class Gate:
        def hold(self):
            pass

    def report(**figures):
        print(json.dumps(figures), flush=True)
        sys.stdin.readline()

    roost.init("auto", log_to_driver=False)
    me, gate = psutil.Process(), Gate.remote()
    roost.get(gate.hold.remote())
    report()
    began_s, began_cpu_s, empty_bytes = time.perf_counter(), cpu_s(me), me.memory_info().rss
    refs = [echo.remote(number) for number in range(count)]
    ping()
    report(
        queued_per_s=count / (time.perf_counter() - began_s),
        driver_queue_us=1e6 * (cpu_s(me) - began_cpu_s) / count,
        driver_bytes_per_task=(me.memory_info().rss - empty_bytes) / count,
    )
    assert roost.why(refs[-1]).reason == "BUSY"
    why_s = statistics.median(seconds_of(lambda: roost.why(refs[-1])) for _ in range(9))
    report(why_ms=1000 * why_s)
    began_s, began_cpu_s = time.perf_counter(), cpu_s(me)
    if ending == "run":
        roost.kill(gate)
        assert roost.get(refs) == list(range(count))
    else:
        for ref in refs:
            roost.cancel(ref)
        assert not roost.wait(refs, num_returns=count)[1]
    report(
        **{
            f"{ending}_per_s": count / (time.perf_counter() - began_s),
            f"driver_{ending}_us": 1e6 * (cpu_s(me) - began_cpu_s) / count,
        }
    )


def ping():
    runtime.session().ask(protocol.Ping())


def until_idle(process):
    while process.cpu_percent(interval=0.3) > 100 * IDLE_SHARE:
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--ending", choices=ENDINGS, help="only this one")
    parser.add_argument("--drive", choices=ENDINGS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        drive(arguments.drive, *arguments.counts)
        return
    endings = [arguments.ending] if arguments.ending else ENDINGS
    columns = [measure(count, endings) for count in arguments.counts]
    print(f"{'queued tasks':24}", *(f"{count:12,}" for count in arguments.counts))
    for name in sorted(columns[0]):
        print(f"{name:24}", *(f"{figures[name]:12,.1f}" for figures in columns))


if __name__ == "__main__":
    main()
