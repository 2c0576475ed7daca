"""Nodes that send a real GCS real reports, and say that every lease runs. They start nothing."""

import asyncio
import contextlib
import multiprocessing
import time

from roost.bus.home import Home
from roost.bus.streams import Bus
from roost.core.quantities import ONE
from roost.internal import notices_pb2 as notices
from roost.internal.reports_pb2 import LEASE_PHASE_RUNNING, Report
from roost.sdk.wire import VERSIONS
from roost_raylet.gcs.reporter import HEARTBEAT_S

_AT_ONCE = 50


@contextlib.contextmanager
def stand_ins(home, count, **resources):
    """They share one process, which is not the caller's, so that nothing holds up a heartbeat."""
    process = multiprocessing.get_context("spawn").Process(
        target=_run, args=(home, count, resources)
    )
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _run(home, count, resources):
    offer = {name: amount * ONE for name, amount in resources.items()}
    reports = [Report(node={"info": {"resources": offer}}) for _ in range(count)]
    for number, report in enumerate(reports):
        info = report.node.info
        info.id, info.versions = f"{number:08x}" * 2, VERSIONS
        # Nothing connects to it, but a node that takes another's address is taken to replace it.
        info.address = f"127.1.{number // 256}.{number % 256}:1"
    asyncio.run(_beat(Home(home), reports))


async def _beat(home, reports):
    bus = await Bus.of_home(home)
    by_stream = {bus.key(f"node:{each.node.info.id}"): each.node for each in reports}
    while True:
        started_s = time.monotonic()
        after = [f"{node.applied_sequence}-0" for node in by_stream.values()]
        for stream, entries in (
            await bus.redis.command("XREAD", "STREAMS", *by_stream, *after) or ()
        ):
            for _, (_, body) in entries:
                _apply(by_stream[stream.decode()], notices.NodeBatch.FromString(body))
        for report in reports:
            report.node.number += 1
        for start in range(0, len(reports), _AT_ONCE):
            await asyncio.gather(*map(bus.send_report, reports[start : start + _AT_ONCE]))
        await asyncio.sleep(started_s + HEARTBEAT_S - time.monotonic())


def _apply(node, batch):
    node.applied_sequence = batch.sequence
    for notice in batch.notices:
        if notice.lease.state == notices.LEASE_STATE_GRANTED:
            node.hosted.add(id=notice.lease.id, phase=LEASE_PHASE_RUNNING)
