"""Has the node's use measured every few seconds, and adds each sample to one report."""

import asyncio
import time
from typing import NoReturn

import structlog

from roost.core.model.quantities import GPU
from roost.internal.reports_pb2 import NodeReport
from roost_raylet.clients.drivers import Drivers
from roost_raylet.host.leases import Host
from roost_raylet.inspection.use_meter import MeteredLease, UseMeter

_SHORTEST_PAUSE_S = 2.0
# With hundreds of workers, samples are spaced out so that they take a fiftieth of a core.
_PAUSE_PER_COST = 50
_LONGEST_PAUSE_S = 30.0

log = structlog.get_logger()


class UseReports:
    """The samples of one node id. They ride on heartbeats, and cause no report of their own."""

    def __init__(self, host: Host, drivers: Drivers) -> None:
        self._host, self._drivers = host, drivers
        self._unsent = b""

    def describe(self, report: NodeReport) -> None:
        report.use, self._unsent = self._unsent, b""

    async def run(self, meter: UseMeter) -> NoReturn:
        cost_s = 0.0
        while True:
            pause_s = max(_SHORTEST_PAUSE_S, _PAUSE_PER_COST * cost_s)
            await asyncio.sleep(min(pause_s, _LONGEST_PAUSE_S))
            leases = [
                MeteredLease(
                    lease.notice.id,
                    lease.pid,
                    {
                        each.index: each.units
                        for each in lease.notice.devices
                        if each.resource == GPU
                    },
                )
                for lease in self._host.leases
            ]
            try:
                self._unsent, cost_s = await asyncio.to_thread(
                    _timed_sample, meter, leases, self._drivers.local_pids
                )
            except Exception:
                log.exception("cannot measure this node's use")
                cost_s = _LONGEST_PAUSE_S


def _timed_sample(
    meter: UseMeter, leases: list[MeteredLease], driver_pids: list[int]
) -> tuple[bytes, float]:
    began_s = time.thread_time()
    return meter.measure(leases, driver_pids).SerializeToString(), time.thread_time() - began_s
