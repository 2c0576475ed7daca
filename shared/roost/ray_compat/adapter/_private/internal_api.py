"""What Data asks about objects as a whole: how much was spilled, and what is being made again."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from roost.sdk.api import object_store
from roost.sdk.api.object_store import free

__all__ = [
    "free",
    "get_local_ongoing_lineage_reconstruction_tasks",
    "get_memory_info_reply",
    "get_state_from_address",
]


def get_state_from_address(address: str | None = None) -> Any:
    """Return the reader of the cluster that this process has joined, the only one that it has."""
    return import_module("ray._private.state").state


def get_memory_info_reply(state: object) -> SimpleNamespace:
    """Return the cluster's totals of spilling. Nothing is restored, as it is read where it lies."""
    totals = object_store.spill_totals()
    stats = SimpleNamespace(
        spilled_bytes_total=totals.size_bytes,
        spill_time_total_s=totals.duration_s,
        restored_bytes_total=0,
        restore_time_total_s=0.0,
    )
    return SimpleNamespace(store_stats=stats)


def get_local_ongoing_lineage_reconstruction_tasks() -> list[tuple[Any, int]]:
    """Return each kind of task that runs again to make lost results, with how many there are."""
    protos = import_module("ray.core.generated.common_pb2")
    status = {True: protos.SUBMITTED_TO_WORKER, False: protos.PENDING_NODE_ASSIGNMENT}
    describe = protos.LineageReconstructionTask
    return [
        (describe(name=each.name, labels=each.labels, status=status[each.is_pushed]), each.count)
        for each in object_store.reruns()
    ]
