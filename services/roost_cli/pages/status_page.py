"""The page and the JSON of `roost status`.

Other commands show parts of it, such as the node types after `up` and the reasons under `why`.
"""

import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from roost.core.model.phrases import counted
from roost.core.model.spec import MAX_WORKERS
from roost.core.model.states import ActorState, GroupState, InstanceState, JobState, NodeState
from roost.history.clock import iso_time
from roost.local_cluster import services
from roost.rpc.as_json import to_json
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost.v1.status_pb2 import (
    Actor,
    Group,
    Instance,
    Job,
    Node,
    NodeReason,
    NodeType,
    Queue,
    Waiting,
)
from roost_cli.output.display import (
    MAX_ROWS,
    Cell,
    amount,
    amounts,
    bar,
    duration,
    in_order,
    labelled,
    price,
    reason_title,
    state,
    table,
    text,
    worker_range,
)
from roost_cli.pages.use_page import (
    device_use,
    holder_rows,
    holders_table,
    idle_gpu_lines,
    node_use,
)

LIVE_JOB_STATES = (JobState.PENDING, JobState.RUNNING)
_RECENT_JOBS = 5


def as_json(status: Status, address: str, past: bool = False) -> dict[str, Any]:
    """Return the JSON of a status, which has pids only for this machine's processes."""
    content: dict[str, Any] = {"address": address} | to_json(status)
    for entry in content["services"] + content["nodes"]:
        # Another machine's pid, or an old one, would name some other process here.
        if past or not entry["pid"] or entry["hostname"] not in ("", socket.gethostname()):
            del entry["pid"]
    return content


def page(
    status: Status, address: str, everything: bool, past: bool = False, waiting_first: bool = False
) -> Iterator[RenderableType]:
    """Yield the page. Unless `everything` is set, it leaves out what has ended and cuts lists."""
    yield headline(status, address)
    yield _moment_line(status) if past else services_line(status)
    if status.store_full:
        yield text(f"{status.store_full}.", "red")
    if status.omitted:
        cut = ", ".join(
            f"{count:,} of its {name}" for name, count in sorted(status.omitted.items())
        )
        yield text(f"The status is too large for one answer, and leaves out {cut}.", "yellow")
    if failures := failures_line(status):
        yield failures
    yield from _consolidation_lines(status)
    yield from idle_gpu_lines(status, None if everything else MAX_ROWS)
    waiting, tables = _waiting_part(status, everything, past), _tables(status, everything)
    yield from chain(waiting, tables) if waiting_first else chain(tables, waiting)


def _tables(status: Status, everything: bool) -> Iterator[RenderableType]:
    """Yield the tables of the status. Without `everything`, most ended entries are left out."""
    yield from ("", node_types_table(status))
    ended_jobs = [job for job in status.jobs if job.state not in LIVE_JOB_STATES]
    ended_jobs.sort(key=lambda job: job.age_s)
    if not everything:
        ended_jobs = [job for job in ended_jobs if job.command or job.failed][:_RECENT_JOBS]
    # Each table's layout, its entries, and the states that it leaves out by default.
    sections: list[tuple[Any, list[Any], tuple[str, ...]]] = [
        (_queues_table, list(status.queues) if _has_queues(status) else [], ()),
        (nodes_table, sorted(status.nodes, key=lambda node: not node.head), (NodeState.DEAD,)),
        (holders_table, holder_rows(status), ()),
        (_instances_table, list(status.instances), (InstanceState.RUNNING, InstanceState.ENDED)),
        (_jobs_table, [j for j in status.jobs if j.state in LIVE_JOB_STATES] + ended_jobs, ()),
        (_actors_table, list(status.actors), (ActorState.DEAD,)),
        (groups_table, list(status.groups), (GroupState.REMOVED,)),
    ]
    for layout, entries, hidden in sections:
        if shown := [
            entry for entry in entries if everything or not hidden or entry.state not in hidden
        ]:
            yield from ("", layout(shown if everything else shown[:MAX_ROWS]))
            if not everything and len(shown) > MAX_ROWS:
                yield text(f"and {len(shown) - MAX_ROWS:,} more: add --all to see them", "dim")


def _has_queues(status: Status) -> bool:
    """True unless there is only the default queue, with nothing set."""
    return len(status.queues) > 1 or any(each.guaranteed or each.limit for each in status.queues)


def _queues_table(queues: Sequence[Queue]) -> RenderableType:
    rows: list[list[Cell]] = [
        [
            f"{queue.name} (removed)" if queue.removed else queue.name,
            f"{queue.weight:g}",
            f"{queue.share:.0%}",
            f"{queue.waiting:,}",
            *(amounts(each) for each in (queue.used, queue.guaranteed, queue.limit)),
        ]
        for queue in queues
    ]
    free = ("HOLDS", "GUARANTEED", "LIMIT")
    return table(("QUEUE", "WEIGHT", "SHARE", "WAITING", *free), rows, free=free)


def _waiting_part(status: Status, everything: bool, past: bool) -> Iterator[RenderableType]:
    yield from ("", waiting_list(status.waiting[: None if everything else MAX_ROWS], past))
    if not everything and len(status.waiting) > MAX_ROWS:
        yield text(f"and {len(status.waiting) - MAX_ROWS:,} more: see `roost why`", "dim")


def workers(status: Status) -> Counter[str]:
    """Count the nodes of each type that run beside the head."""
    return Counter(
        node.type for node in status.nodes if node.state != NodeState.DEAD and not node.head
    )


def serve_runs(status: Status) -> bool:
    """True if the cluster has a Serve controller that is not dead."""
    return any(
        a.class_name == "ServeController" and a.state != ActorState.DEAD for a in status.actors
    )


def headline(status: Status, address: str) -> Text:
    cap = "no limit" if status.max_workers == MAX_WORKERS else f"max_workers {status.max_workers:,}"
    summary = f"{counted(workers(status).total(), 'worker')} ({cap})"
    if status.price_per_hour:
        summary += f", {price(status.price_per_hour)} an hour"
    return Text.assemble("Cluster ", text(status.cluster_name, "bold"), f" at {address}: {summary}")


def services_line(status: Status) -> Text:
    """Return the line that lists the services, and warns of a missing autoscaler."""
    # The others are sorted by role, as the cluster lists them by address, which differs at
    # each start.
    first = {services.REDIS: 0, services.GCS: 1}
    listed = (service.role for service in status.services)
    roles = Counter(sorted(listed, key=lambda role: (first.get(role, len(first)), role)))
    leads = next((f"leader at {s.address}" for s in status.services if s.leader), "1 leader")
    names = [
        f"{role} ({leads}, {count - 1} standby)" if role == services.GCS and count > 1 else role
        for role, count in roles.items()
    ]
    line = text(f"Services: {', '.join(names)}")
    if status.max_workers and services.AUTOSCALER not in roles:
        line.append("; no autoscaler answers", "red")
    if status.malformed_reports:
        line.append(
            f"; {counted(status.malformed_reports, 'malformed report')} set aside", "yellow"
        )
    return line


def failures_line(status: Status) -> Text | None:
    """Return the line that counts the recent failures and points to the last, if there are any."""
    counts = {"job": status.failed_jobs, "actor": status.failed_actors}
    ended: list[Job | Actor] = [*status.jobs, *status.actors]
    last = max((each for each in ended if each.failed), key=lambda e: e.ended_ms, default=None)
    if last is None or not any(counts.values()):
        return None
    failed = " and ".join(counted(count, kind) for kind, count in counts.items() if count)
    return text(f"{failed} failed in the last day; the latest: `roost why {last.id}`", "red")


def _consolidation_lines(status: Status) -> Iterator[Text]:
    """Yield the lines on the nodes that are being emptied, and on what more could be saved."""
    about = status.consolidation
    if about.moving_node_ids:
        yield text(f"Emptying {counted(len(about.moving_node_ids), 'node')} to save money.")
    if about.could_save_per_hour or about.could_save_nodes:
        saving = counted(about.could_save_nodes, "node")
        if about.could_save_per_hour:
            saving = f"{price(about.could_save_per_hour)} an hour"
        also = "" if about.enabled else " and consolidation were on"
        yield text(
            f"About {saving} could be saved if more work were preemptible{also}; "
            "`roost why NODE` names it."
        )


def node_reasons(name: str, reasons: Sequence[NodeReason]) -> Iterator[RenderableType]:
    """Yield why a node stays or is leaving."""
    for each in reasons:
        title = Text.assemble(text(each.reason), ": ", text(f"node {name}", "bold"))
        yield labelled(title, {"why": each.detail, "fix": each.fix})


def _moment_line(status: Status) -> Text:
    return text(f"As it was at {iso_time(status.time_ms)}", "yellow")


def node_types_table(status: Status) -> RenderableType:
    """Return the table of node types, followed by the errors of those whose launches fail."""
    running = workers(status)
    heads = {node.type for node in status.nodes if node.head}
    priced = any(node_type.HasField("price") for node_type in status.node_types)

    def row(node_type: NodeType) -> list[Cell]:
        limits = worker_range(node_type.min_workers, node_type.max_workers)
        counts = [f"{running[node_type.name]:,}", "suspended" if node_type.suspended else limits]
        if node_type.name in heads and not node_type.max_workers:
            counts = ["head", ""]
        cost = price(node_type.price) if node_type.HasField("price") else ""
        offers = amounts(node_type.resources) or "nothing"
        return [node_type.name, *counts, *([cost] if priced else []), offers]

    headings = ["NODE TYPE", "WORKERS", "LIMITS", *(["PER HOUR"] if priced else []), "EACH OFFERS"]
    errors = [
        text(f"Launches of {node_type.name} fail: {node_type.launch_error}", "red")
        for node_type in status.node_types
        if node_type.launch_error
    ]
    rows = map(row, status.node_types)
    return Stack(table(headings, rows, free=("NODE TYPE", "EACH OFFERS")), *errors)


def nodes_table(nodes: Sequence[Node]) -> RenderableType:
    """Return the table of nodes, with a row for each resource, and their details below it."""
    rows: list[list[Cell]] = []
    for node in nodes:
        condition = state(node.state)
        if node.state == NodeState.ALIVE and node.HasField("idle_s") and not node.head:
            condition = text(f"idle {duration(node.idle_s)}", "dim")
        first: list[Cell] = [node.id, node.type or "(by hand)", condition]
        for usage in list(_usage(node)) or [["", "", "", ""]]:
            rows.append([*first, *usage])
            first = ["", "", ""]
    headings = (
        "NODE",
        "TYPE",
        "STATE",
        "RESOURCE",
        "HELD",
        "",
        "USED" if any(n.used for n in nodes) else "",
    )
    details = [text(f"{node.id}: {node.detail}", "dim") for node in nodes if node.detail]
    details += [text(f"{n.id} cannot leave yet: {n.obstacle}", "dim") for n in nodes if n.obstacle]
    return Stack(table(headings, rows, free=("TYPE", "RESOURCE", "USED")), *details)


def _usage(node: Node) -> Iterator[list[Cell]]:
    """Yield a label, a bar, the amounts held and the use for each resource or device."""
    if node.state == NodeState.DEAD:
        return
    for name in in_order(node.total):
        devices = [
            (f"{name} {device.index}", device.total, device.available, device_use(device))
            for device in node.devices
            if device.resource == name
        ]
        whole = [(name, node.total[name], node.available.get(name, 0), node_use(node, name))]
        for label, total, available, used in devices or whole:
            held = total - available
            yield [label, bar(held, total), f"{amount(name, held)}/{amount(name, total)}", used]


def _instances_table(instances: Sequence[Instance]) -> Table:
    rows: Iterator[list[Cell]] = (
        [i.id, i.type, state(i.state), duration(i.age_s), i.detail] for i in instances
    )
    return table(("INSTANCE", "TYPE", "STATE", "AGE", ""), rows, free=("TYPE", ""))


def _jobs_table(jobs: Sequence[Job]) -> Table:
    def row(job: Job) -> list[Cell]:
        condition = state(job.state)
        if job.state == JobState.FAILED and job.HasField("exit_code"):
            condition.append(f" ({job.exit_code})")
        if job.driver_away:
            condition.append(", driver away")
        if job.retries:
            number = job.tries + 1 if job.state == JobState.PENDING else max(job.tries, 1)
            condition.append(f", try {number - job.preemptions:,} of {job.retries + 1:,}")
        if job.preemptions:
            condition.append(f", gave way {job.preemptions:,} x")
        return [
            job.id,
            condition,
            duration(job.age_s),
            job.name if job.command else f"{job.name} (a driver)",
        ]

    return table(("JOB", "STATE", "AGE", "NAME"), map(row, jobs), free=("NAME",))


def _actors_table(actors: Sequence[Actor]) -> Table:
    rows: Iterator[list[Cell]] = (
        [a.id, a.class_name, a.name, _actor_state(a), a.node_id] for a in actors
    )
    return table(("ACTOR", "CLASS", "NAME", "STATE", "NODE"), rows, free=("CLASS", "NAME"))


def _actor_state(actor: Actor) -> Text:
    if actor.failed:
        return text(f"{actor.state} ({actor.cause})", "red")
    return text(actor.state, "dim") if actor.state == ActorState.DEAD else state(actor.state)


def groups_table(groups: Sequence[Group]) -> Table:
    def row(group: Group) -> list[Cell]:
        nodes = [bundle.node_id for bundle in group.bundles if bundle.node_id]
        placed = f"{len(nodes):,} of {len(group.bundles):,}"
        if nodes:
            placed += f", on {counted(len(set(nodes)), 'node')}"
        return [group.id, group.name, state(group.state), group.strategy, placed]

    headings = "GROUP", "NAME", "STATE", "STRATEGY", "BUNDLES PLACED"
    return table(headings, map(row, groups), free=("NAME", "BUNDLES PLACED"))


def waiting_list(entries: Sequence[Waiting], past: bool = False) -> RenderableType:
    if not entries:
        return text("Nothing was waiting." if past else "Nothing is waiting.")
    parts: list[RenderableType] = []
    for entry in entries:
        parts += ["", waiting_entry(entry)]
    return Stack(*parts[1:])


def waiting_entry(entry: Waiting, timed: bool = True) -> RenderableType:
    """Return one reason. With `timed`, it says how long the work has waited."""
    many = entry.count > 1
    subject = f"{counted(entry.count, entry.kind) if many else entry.kind} {entry.name}".strip()
    waited = f", for {duration(entry.waiting_s)}" if timed else ""
    title = reason_title(
        entry.reason,
        entry.outlook,
        text(subject, "bold"),
        text(f"{waited}, id {entry.id}", "dim"),
    )
    return labelled(title, {"why": entry.detail, "fix": entry.fix})
