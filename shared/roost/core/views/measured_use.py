"""Adds what raylets have measured to the status, and finds the holders of idle GPUs.

Only the leader has the samples, as they are never logged. So the past shows none.
"""

from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from roost.core.model.quantities import GPU
from roost.core.state.cluster import State
from roost.core.state.nodes import Lease
from roost.internal.reports_pb2 import LeaseUse, NodeUse
from roost.v1 import status_pb2 as v1

IDLE_GPUS_AFTER_S = 300
# A raylet samples at least every 30 s. An older sample would hide that its meter is stuck.
_MAX_AGE_MS = 90_000


def latest_use(state: State, node_id: str, now_ms: int) -> NodeUse | None:
    """Return a node's last sample, if it has a recent one."""
    heartbeat = state.leader_local.nodes.get(node_id)
    if not (heartbeat and heartbeat.use) or now_ms - heartbeat.use_ms > _MAX_AGE_MS:
        return None
    try:
        return NodeUse.FromString(heartbeat.use)
    except DecodeError:
        return None


def add_node_use(use: NodeUse, shown: v1.Node) -> None:
    shown.used.MergeFrom(use.used)
    shown.machine_memory_used = use.machine_used_bytes
    shown.machine_memory_limit = use.machine_limit_bytes
    for device in shown.devices if use.gpus else ():
        if device.resource == GPU and (gpu := use.gpus.get(device.index)):
            if gpu.HasField("busy"):
                device.used = gpu.busy
            if gpu.total_bytes:
                device.memory_used, device.memory_total = gpu.used_bytes, gpu.total_bytes


def add_holder_use(use: NodeUse, leases: Sequence[Lease], holder: v1.Holder) -> None:
    """Add up the use of a holder's leases. It leaves a GPU idle if all of them on that one do."""
    for lease in leases:
        if measured := use.leases.get(lease.id):
            _add(holder, measured)
    for share in _gpus_of(holder) if use.gpus else ():
        idle = [
            use.leases.get(lease.id, LeaseUse()).gpu_idle_s
            for lease in leases
            if any((x.resource, x.device) == (GPU, share.index) for x in lease.allocation.shares)
        ]
        if all(share.index in each for each in idle):
            share.idle_s = min(each[share.index] for each in idle)


def add_group_use(use: NodeUse, placed_s: float, holder: v1.Holder) -> None:
    """Add up the use of a group's members. It leaves a GPU idle if they do, or if all work does.

    `placed_s` is the time since the group was placed, as a GPU may have been idle before that.
    """
    for member in holder.members:
        _add(holder, member)
    for share in _gpus_of(holder) if use.gpus else ():
        inside = [
            x for member in holder.members for x in _gpus_of(member) if x.index == share.index
        ]
        times_s = []
        if inside and all(each.HasField("idle_s") for each in inside):
            times_s.append(min(each.idle_s for each in inside))
        if (gpu := use.gpus.get(share.index)) and gpu.HasField("idle_s"):
            times_s.append(min(gpu.idle_s, placed_s))
        if times_s:
            share.idle_s = max(times_s)


def has_long_idle_gpu(use: NodeUse) -> bool:
    """True if a GPU of the node, or a lease's share of one, has been idle for long."""
    if not use.gpus:
        return False
    of_leases = (idle_s for each in use.leases.values() for idle_s in each.gpu_idle_s.values())
    return max([*(gpu.idle_s for gpu in use.gpus.values()), *of_leases]) >= IDLE_GPUS_AFTER_S


def idle_gpus(nodes: Iterable[v1.Node]) -> list[v1.IdleGpus]:
    """Return the holders that have left a GPU idle for `IDLE_GPUS_AFTER_S`, the longest first."""
    found = [
        v1.IdleGpus(
            id=holder.id,
            kind=holder.kind,
            name=holder.name,
            job_id=holder.job_id,
            node_id=node.id,
            devices=[share.index for share in idle],
            amount=round(sum(share.amount for share in idle), 4),
            idle_s=min(share.idle_s for share in idle),
        )
        for node in nodes
        if GPU in node.used
        for holder in node.holders
        if (idle := [share for share in holder.devices if share.idle_s >= IDLE_GPUS_AFTER_S])
    ]
    return sorted(found, key=lambda each: -each.idle_s)


def _gpus_of(holder: v1.Holder) -> Iterator[v1.DeviceShare]:
    return (share for share in holder.devices if share.resource == GPU)


def _add(holder: v1.Holder, part: LeaseUse | v1.Holder) -> None:
    if not holder.used:
        holder.used.MergeFrom(part.used)
        return
    for name, amount in part.used.items():
        holder.used[name] = round(holder.used[name] + amount, 2)
