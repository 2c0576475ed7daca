"""The status of a cluster that is too large to start on one machine."""

import time

from roost.v1.control_plane_pb2 import GetStatusResponse

GPUS = 8
TYPES = ("a100", "h100", "l4", "l40s")


def large_status(nodes=1000, waiting=5000):
    """Return a status in which each GPU has a named actor, and most waiting work has one reason."""
    status = GetStatusResponse(cluster_name="large", provider="aws", max_workers=nodes)
    status.time_ms = int(time.time() * 1000)
    for name in TYPES:
        size = {"resources": {"CPU": 64, "GPU": GPUS}, "max_workers": nodes // len(TYPES)}
        status.node_types.add(name=name, price=30, **size)
    for number in range(nodes):
        _add_node(status, number)
    for number in range(waiting):
        entry = status.waiting.add(id=f"w{number}", kind="actor", name=f"late-{number}", count=1)
        entry.reason, entry.outlook = "BUSY", "queued"
        entry.detail = f"It needs {{CPU: {number if number % 5 == 4 else 1}}}."
        entry.fix = "Wait for that work to end."
    return status


def _add_node(status, number):
    id, type = f"{number:016x}", TYPES[number % len(TYPES)]
    instance = status.instances.add(id=f"{type}-{number}", type=type, state="RUNNING", node_id=id)
    node = status.nodes.add(id=id, type=type, state="ALIVE", instance_id=instance.id)
    node.total.update(CPU=64, GPU=GPUS)
    node.available.update(CPU=64 - 4 * GPUS, GPU=GPUS / 4)
    for index in range(GPUS):
        names = {"id": f"a{number}.{index}", "name": f"replica-{number * GPUS + index}"}
        status.actors.add(class_name="Model", state="ALIVE", node_id=id, **names)
        node.devices.add(resource="GPU", index=index, total=1, available=0.25)
        holder = node.holders.add(kind="actor", count=1, resources={"CPU": 4, "GPU": 0.75}, **names)
        holder.devices.add(resource="GPU", index=index, amount=0.75)
