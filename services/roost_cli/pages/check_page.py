"""The page of `roost check`: what a cluster file means, and its findings."""

from collections.abc import Iterator

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.text import Text

from roost.config.cluster_config import ClusterConfig
from roost.core.model.gang import Gang
from roost.core.model.phrases import counted
from roost.core.model.quantities import format_units
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec, NodeType
from roost_cli.inputs.cluster_file import FileFinding, LoadedFile, count_errors
from roost_cli.output.display import (
    Cell,
    Phrases,
    duration,
    exact_amounts,
    labelled,
    price,
    state,
    table,
    text,
    worker_range,
)


def check_page(loaded: LoadedFile) -> Iterator[RenderableType]:
    """Yield each cluster's tables, then every finding, and then their count."""
    for cluster in loaded.clusters:
        place = f" at {loaded.file}:{cluster.line}" if len(loaded.clusters) > 1 else ""
        yield Text.assemble(
            "Cluster ", text(cluster.spec.name, "bold"), text(f" ({cluster.format}){place}")
        )
        yield from (text(_scaling(cluster.spec)), "", _node_types(cluster), "")
        if cluster.spec.queues:
            yield from (_queues(cluster.spec), "")
        if cluster.gang:
            yield from (_gang(cluster.gang), "")
    for found in loaded.findings:
        yield from (_finding(found), "")
    errors = count_errors(loaded.findings)
    counts = {"error": errors, "warning": len(loaded.findings) - errors}
    summary = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    yield text(f"{summary or 'No mistakes found'}.", "bold")


def _scaling(spec: ClusterSpec) -> str:
    """Return a sentence on how far the cluster scales."""
    if not spec.autoscaling:
        workers = sum(bounds.initial for bounds in spec.bounds.values())
        return f"Autoscaling is off: it stays at {counted(workers, 'worker')}."
    most = min(sum(bounds.maximum for bounds in spec.bounds.values()), spec.max_workers)
    if not most:
        return "It has no workers."
    limit = "with no limit" if most == MAX_WORKERS else f"up to {counted(most, 'worker')}"
    return f"It scales {limit}. Idle workers leave after {duration(spec.idle_timeout_ms / 1000)}."


def _node_types(cluster: ClusterConfig) -> RenderableType:
    """Return the table of node types, with the head's first."""
    spec = cluster.spec
    priced = any(node_type.price_micros is not None for node_type in spec.node_types)

    def row(node_type: NodeType) -> list[Cell]:
        offers = [Phrases(exact_amounts(node_type.resources) or "nothing")]
        if labels := ", ".join(f"{key}={value}" for key, value in node_type.labels.items()):
            offers.append(Phrases(f"labels: {labels}", "dim"))
        cost = "" if node_type.price_micros is None else price(node_type.price_micros / MICROS)
        costs = [cost] if priced else []
        return [node_type.name, _workers(node_type, spec), *costs, Stack(*offers)]

    head_first = sorted(spec.node_types, key=lambda node_type: node_type.name != spec.head_type)
    headings = ["NODE TYPE", "WORKERS", *(["PER HOUR"] if priced else []), "EACH OFFERS"]
    return table(headings, map(row, head_first), free=("NODE TYPE", "EACH OFFERS"))


def _queues(spec: ClusterSpec) -> RenderableType:
    rows: list[list[Cell]] = [
        [
            queue.name,
            format_units(queue.weight),
            Phrases(exact_amounts(queue.guaranteed)),
            Phrases(exact_amounts(queue.limit)),
        ]
        for queue in spec.queue_specs.values()
    ]
    return table(("QUEUE", "WEIGHT", "GUARANTEED", "LIMIT"), rows, free=("GUARANTEED", "LIMIT"))


def _workers(node_type: NodeType, spec: ClusterSpec) -> Text:
    """Return the cell that says how many workers of this type there may be."""
    least, most, _ = spec.bounds[node_type.name]
    span = worker_range(least, most)
    if node_type.name == spec.head_type:
        span = f"head + {span}" if most else "head"
    if node_type.suspended:
        span = "suspended"
    cell = text(span)
    if node_type.hosts > 1:
        cell.append(f"\nin sets of {node_type.hosts}", "dim")
    return cell


def _gang(gang: Gang) -> RenderableType:
    """Return a table of the pods that a gang scheduler is asked for, at each size of cluster."""
    rows: list[list[Cell]] = []
    named = {"minimum": gang.minimum, "desired": gang.desired, "maximum": gang.maximum}
    for name, totals in named.items():
        if totals.members == MAX_WORKERS:
            rows.append([name, "no limit", ""])
        else:
            rows.append([name, f"{totals.members:,}", Phrases(exact_amounts(totals.resources))])
    reserved = exact_amounts(gang.min_resources)
    if gang.submitter:
        reserved += " (with the submitter)"
    rows.append(["PodGroup", f"{gang.min_member:,}", Phrases(reserved)])
    return table(("GANG", "PODS", "THEY REQUEST"), rows, free=("THEY REQUEST",))


def _finding(found: FileFinding) -> RenderableType:
    title = Text.assemble(text(f"{found.place}: ", "bold"), state(found.finding.severity))
    return labelled(title, {"what": f"{found.finding.message}.", "fix": found.finding.fix})
