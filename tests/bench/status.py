"""Measures how much of the leader's time a status and a scrape take in a large, full cluster.

Run it as `python -m tests.bench.status [NODES]`.
"""

import itertools
import sys
import time

from roost.core.fold.turn import Turn
from roost.core.model.quantities import ONE
from roost.core.model.spec import NO_FILE
from roost.core.state.cluster import State
from roost.core.views.answers import StateReader
from roost.internal.events_pb2 import Event
from roost.metrics.gauges import read_gauges
from roost_gcs.metrics.counters import Counters

GPUS = 4
BACKLOGS = 2
TASK = {"job_id": "j", "shape": {"amounts": {"CPU": ONE, "GPU": ONE // 2}}}


def events(nodes):
    """Yield the events of a cluster whose nodes each run eight tasks, on half a GPU each."""
    resources = {"CPU": 2 * GPUS * ONE, "GPU": GPUS * ONE, "memory": 2**36 * ONE}
    yield Event(spec_applied=NO_FILE.to_proto())
    for node in range(nodes):
        yield Event(node_joined={"id": f"{node:016x}", "resources": resources})
    home = {"home_id": f"{0:016x}"}
    yield Event(job_started={"id": "j", **home})
    for backlog in range(BACKLOGS):
        wanted = {"task_class": TASK, "wanted": nodes * GPUS, "name": "step"}
        yield Event(backlog_changed={"id": f"b{backlog}", **wanted, **home})
    places = itertools.product(range(nodes), range(GPUS), range(BACKLOGS))
    for id, (node, gpu, backlog) in enumerate(places, start=1):
        share = {"resource": "GPU", "index": gpu, "units": ONE // 2}
        lease = {"id": id, "demand_id": f"b{backlog}", "node_id": f"{node:016x}"}
        yield Event(lease_granted={**lease, "devices": [share]})


def least_cpu_ms(action):
    def once():
        started = time.process_time()
        action()
        return time.process_time() - started

    return 1000 * min(once() for _ in range(10))


def main(nodes):
    state, log = State(), list(events(nodes))
    turn = Turn(state, 0)
    for event in log:
        turn.emit(event)
    reader, counters = StateReader(state, 0), Counters(None, state, 1)
    print(f"{nodes:,} nodes, {len(state.leases):,} leases")
    print(f"a status: {least_cpu_ms(reader.status):.0f} ms, {reader.status().ByteSize():,} bytes")
    print(f"a scrape: {least_cpu_ms(lambda: read_gauges(reader)):.1f} ms")
    counting_ms = least_cpu_ms(lambda: counters.appended(log, 0.001))
    print(f"counting: {1000 * counting_ms / len(log):.1f} µs an event")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
