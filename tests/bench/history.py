"""Measures how long questions about the past take, and what they cost the leader.

Run it as `python -m tests.bench.history [EVENTS]`.
"""

import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE
from roost.internal.events_pb2 import Event
from roost.store.cluster_store import ClusterStore
from roost_gcs.retention import Retention
from tests.bench.long_log import start_gcs, write_log
from tests.bench.timing import seconds_of
from tests.support.redis import running_redis
from tests.support.sandbox import Sandbox

CPUS = 4


def steps():
    """Yield batches of events for ever, in which a driver runs four tasks at a time."""
    yield [
        Event(spec_applied=NO_FILE.to_proto()),
        Event(node_joined={"id": "n", "head": True, "resources": {"CPU": CPUS * ONE}}),
        Event(job_started={"id": "j", "name": "driver.py", "home_id": "n"}),
    ]
    wanted = {"task_class": {"job_id": "j", "shape": {"amounts": {"CPU": ONE}}}, "wanted": CPUS}
    for number in itertools.count():
        id, leases = f"{number:016x}", range(number * CPUS + 1, (number + 1) * CPUS + 1)
        yield [
            Event(backlog_changed={"id": id, "home_id": "n", "name": "step", **wanted}),
            *(Event(lease_granted={"id": n, "demand_id": id, "node_id": "n"}) for n in leases),
        ]
        yield [
            *(Event(lease_revoked={"id": n, "cause": {"code": "TASKS_DONE"}}) for n in leases),
            Event(backlog_ended={"id": id, "home_id": "n"}),
        ]
        yield [Event(lease_ended={"id": n}) for n in leases]


async def gcs_with_history(url, sandbox, events):
    store = await ClusterStore.connect(url, "default")
    async for _ in write_log(store, steps(), events, Retention()):
        pass
    control = await start_gcs(store, url, sandbox)
    while not control.status():
        await asyncio.sleep(0.01)
    await store.close()
    return control


def measure(control, what, question):
    with ThreadPoolExecutor() as pool:
        answer, waits = pool.submit(seconds_of, question), []
        while not answer.done():
            waits.append(seconds_of(control.Why) * 1000)
            time.sleep(0.05)
    leader = f"median {statistics.median(waits):.0f} ms, slowest {max(waits):.0f} ms"
    print(f"{what}: {answer.result():.2f} s; meanwhile the leader answers in: {leader}")


def repeat(what, questions):
    waits = [seconds_of(question) * 1000 for question in questions]
    print(f"{what}: median {statistics.median(waits):.0f} ms, slowest {max(waits):.0f} ms")


def main(events):
    with running_redis() as url, contextlib.closing(Sandbox()) as sandbox:
        control = asyncio.run(gcs_with_history(url, sandbox, events))
        now = control.GetStatus()
        middle = {"unix_ms": (now.kept_since_ms + now.time_ms) // 2}
        print(f"{events:,} events")
        measure(control, "a moment, in a new process", lambda: control.GetStatus(at=middle))
        measure(control, "a moment again", lambda: control.GetStatus(at=middle))
        measure(control, "the first timeline", control.GetTimeline)
        repeat("the timeline again", [control.GetTimeline] * 20)
        moments = (random.randint(now.kept_since_ms, now.time_ms) for _ in range(50))
        repeat("a slider", [partial(control.GetStatus, at={"unix_ms": ms}) for ms in moments])
        measure(control, "a task's story", lambda: control.GetHistory(id="step"))
        measure(control, "an export", lambda: list(control.ExportLog()))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200_000)
