"""Divides the measured use of each GPU among a node's leases, and times how long each is idle."""

from collections.abc import Mapping

from roost.core.model.quantities import GPU, GPU_MEMORY
from roost.internal.reports_pb2 import NodeUse
from roost_raylet.machine.gpu_use import GpuSample


class GpuShares:
    """Remembers since when each device, and each lease's share of one, has done no work."""

    def __init__(self) -> None:
        # By a device's index and a lease's id, which is 0 for the device itself.
        self._idle_since_s: dict[tuple[int, int], float] = {}

    def add_to(
        self,
        use: NodeUse,
        samples: Mapping[int, GpuSample],
        shares: Mapping[int, Mapping[int, int]],
        lease_by_pid: Mapping[int, int],
        now_s: float,
    ) -> None:
        """Add the GPUs' figures to `use`. `shares` has the units held, by device and lease."""
        before, self._idle_since_s = self._idle_since_s, {}

        def idle_s(index: int, lease_id: int) -> int:
            since_s = self._idle_since_s[index, lease_id] = before.get((index, lease_id), now_s)
            return round(now_s - since_s)

        for index, sample in samples.items():
            held, device = shares.get(index, {}), use.gpus[index]
            busy_parts, memory_parts = _parts(sample, held, lease_by_pid)
            if sample.used_bytes is not None and sample.total_bytes is not None:
                device.used_bytes, device.total_bytes = sample.used_bytes, sample.total_bytes
                use.used[GPU_MEMORY] += sample.used_bytes
                for id in {*held, *memory_parts}:
                    use.leases[id].used[GPU_MEMORY] += round(memory_parts.get(id, 0))
            if sample.busy is None:
                continue
            device.busy = sample.busy
            use.used[GPU] += sample.busy
            if not sample.busy:
                device.idle_s = idle_s(index, 0)
            for id in {*held, *busy_parts}:
                busy = sample.busy * busy_parts.get(id, 0)
                use.leases[id].used[GPU] += busy
                if id in held and not busy:
                    use.leases[id].gpu_idle_s[index] = idle_s(index, id)


def _parts(
    sample: GpuSample, held: Mapping[int, int], lease_by_pid: Mapping[int, int]
) -> tuple[Mapping[int, float], Mapping[int, float]]:
    """Return each lease's fraction of a device's work, and its bytes of the device's memory.

    In a container, NVML may give the machine's pids, which name no worker here. The device's
    holders then divide its figures as they divide the device.
    """
    memory = _by_lease(sample.bytes_by_pid, lease_by_pid)
    if not any(memory.values()):
        fractions = _fractions(held, sum(held.values()))
        return fractions, {id: part * (sample.used_bytes or 0) for id, part in fractions.items()}
    if work := sum(sample.busy_by_pid.values()):
        return _fractions(_by_lease(sample.busy_by_pid, lease_by_pid), work), memory
    # Only a process that has opened the device can be the one that keeps it busy.
    present = {id: held[id] for id in memory if id in held} or dict.fromkeys(memory, 1)
    return _fractions(present, sum(present.values())), memory


def _by_lease(by_pid: Mapping[int, float], lease_by_pid: Mapping[int, int]) -> dict[int, float]:
    sums: dict[int, float] = {}
    for pid in by_pid.keys() & lease_by_pid.keys():
        sums[lease_by_pid[pid]] = sums.get(lease_by_pid[pid], 0) + by_pid[pid]
    return sums


def _fractions(parts: Mapping[int, float], whole: float) -> dict[int, float]:
    return {id: part / whole for id, part in parts.items()}
