"""The parts of `roost status` that show measured use beside what is held."""

from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table
from rich.text import Text

from roost.core.model.phrases import listed
from roost.core.model.quantities import CPU, GPU, GPU_MEMORY, MEMORY
from roost.v1.control_plane_pb2 import GetStatusResponse
from roost.v1.status_pb2 import Device, Holder, Node
from roost_cli.output.display import Cell, Phrases, amount, amounts, duration, table, text

_MAX_PIDS = 3


def node_use(node: Node, resource: str) -> str:
    return amount(resource, node.used[resource]) if resource in node.used else ""


def device_use(device: Device) -> str:
    parts = [f"{device.used:.0%}"] if device.HasField("used") else []
    if device.HasField("memory_used"):
        parts.append(f"{amount(MEMORY, device.memory_used)}/{amount(MEMORY, device.memory_total)}")
    return ", ".join(parts)


def holder_rows(status: GetStatusResponse) -> list[tuple[str, Holder]]:
    """Return the work that has processes, each with its node's id. What holds most comes first."""
    rows = [
        (node.id, work)
        for node in status.nodes
        for holder in node.holders
        for work in holder.members or [holder]
        if work.pids
    ]
    return sorted(rows, key=lambda row: [-row[1].resources.get(name, 0) for name in (GPU, CPU)])


def holders_table(rows: Sequence[tuple[str, Holder]]) -> Table:
    def row(node_id: str, holder: Holder) -> list[Cell]:
        pids = [*map(str, holder.pids[:_MAX_PIDS]), *(["..."] if holder.pids[_MAX_PIDS:] else [])]
        held, used = Phrases(amounts(holder.resources)), Phrases(_use(holder.used))
        return [f"{holder.kind} {holder.name}", node_id[:8], " ".join(pids), held, used]

    headings = "HOLDER", "NODE", "PIDS", "HOLDS", "USES"
    return table(headings, (row(*each) for each in rows), free=("HOLDER", "PIDS", "HOLDS", "USES"))


def idle_gpu_lines(status: GetStatusResponse, limit: int | None) -> Iterator[Text]:
    for each in status.idle_gpus[:limit]:
        devices = listed([str(index) for index in each.devices])
        holder = f"{each.kind.capitalize()} {each.name or each.id}"
        where = f"GPU {devices} of node {each.node_id}"
        yield text(f"{holder} has left {where} idle for {duration(each.idle_s)}.", "yellow")
    if limit is not None and len(status.idle_gpus) > limit:
        yield text(f"and {len(status.idle_gpus) - limit:,} more: add --all to see them", "dim")


def _use(used: Mapping[str, float]) -> str:
    line = amounts({name: number for name, number in used.items() if name != GPU_MEMORY})
    return f"{line}, {amount(MEMORY, used[GPU_MEMORY])} GPU memory" if GPU_MEMORY in used else line
