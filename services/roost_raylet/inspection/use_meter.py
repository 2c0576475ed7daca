"""Measures the CPU, memory and GPUs that this node's processes use, in all and for each lease.

It blocks while it reads, so `use_reports` calls it on a thread. It outlasts a node id.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.model.quantities import CPU, MEMORY
from roost.internal.reports_pb2 import NodeUse
from roost_raylet.inspection.gpu_shares import GpuShares
from roost_raylet.machine.gpu_use import GpuReader
from roost_raylet.machine.memory import MemoryReader, share_of_memory_bytes
from roost_raylet.machine.process_table import ProcessTable


class MeteredLease(NamedTuple):
    """A lease, with its process or else 0, and the units that it holds of each GPU by index."""

    id: int
    pid: int
    gpus: Mapping[int, int]


class UseMeter:
    """Takes samples of this raylet's processes. CPU is the mean since the sample before."""

    def __init__(self, gpu_ids: list[str]) -> None:
        self._table, self._memory = ProcessTable(), MemoryReader()
        self._gpus, self._gpu_shares = GpuReader(gpu_ids), GpuShares()
        self._sampled_at_s = time.monotonic()
        # By pid: the CPU time of the process and all its descendants, at the last sample.
        self._cpu_s = {os.getpid(): time.process_time()}

    def measure(self, leases: Sequence[MeteredLease], driver_pids: Sequence[int]) -> NodeUse:
        """Return a sample. A lease counts with its descendants, and a driver without them.

        A driver's descendants may be a whole cluster that it has started.
        """
        self._table.refresh()
        own = self._table.tree(os.getpid())
        drivers = set(driver_pids).difference(own)
        trees = {lease.id: self._table.tree(lease.pid) for lease in leases if lease.pid}
        forked = {pid for tree in trees.values() if len(tree) > 1 for pid in tree}
        cores = self._measure_cores(own, drivers)
        sizes = {pid: share_of_memory_bytes(pid, pid in forked) for pid in (*own, *drivers)}
        machine = self._memory.usage()
        use = NodeUse(
            machine_used_bytes=machine.used_bytes, machine_limit_bytes=machine.limit_bytes
        )
        use.used[CPU] = sum(cores.get(pid, 0) for pid in (own[0], *drivers))
        use.used[MEMORY] = sum(sizes.values())
        for id, tree in trees.items():
            if tree[0] in cores:
                used = use.leases[id].used
                used[CPU], used[MEMORY] = cores[tree[0]], sum(sizes.get(pid, 0) for pid in tree)
        shares: dict[int, dict[int, int]] = defaultdict(dict)
        for lease in leases:
            for index, units in lease.gpus.items():
                shares[index][lease.id] = units
        lease_by_pid = {pid: id for id, tree in trees.items() for pid in tree}
        self._gpu_shares.add_to(use, self._gpus.read(), shares, lease_by_pid, time.monotonic())
        for used in (use.used, *(each.used for each in use.leases.values())):
            used.update({name: round(amount, 2) for name, amount in used.items()})
        return use

    def _measure_cores(self, own: list[int], drivers: set[int]) -> dict[int, float]:
        """Return how many cores each process has kept busy, with its descendants.

        The time of a child that has ended is in its parent's figures, so short ones count too.
        """
        import psutil

        now_s, totals_s = time.monotonic(), dict[int, float]()
        for pid in (*reversed(own), *drivers):
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(pid).cpu_times()
                totals_s[pid] = times.user + times.system
                if pid in drivers:
                    # It may have run for long before it attached.
                    self._cpu_s.setdefault(pid, totals_s[pid])
                else:
                    living_s = sum(totals_s.get(x, 0) for x in self._table.children.get(pid, ()))
                    totals_s[pid] += times.children_user + times.children_system + living_s
        elapsed_s, before_s = now_s - self._sampled_at_s, self._cpu_s
        self._sampled_at_s, self._cpu_s = now_s, totals_s
        # A child that ends during a sample may count twice or not at all, so the figure is clamped.
        most = os.cpu_count() or 1
        return {
            pid: min(max(total_s - before_s.get(pid, 0), 0) / elapsed_s, most)
            for pid, total_s in totals_s.items()
        }
