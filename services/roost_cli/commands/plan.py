"""`roost plan` shows what a cluster file would launch for a workload. It needs no cluster."""

import sys
from collections.abc import Iterator, Sequence
from json import dumps
from pathlib import Path

from roost.config.files.cluster import read_content, source_name
from roost.config.files.workload import SIZE_FACTOR, read_workload
from roost.config.findings import Finding, Severity
from roost.core.model.errors import InvalidInput
from roost.core.model.spec import MICROS
from roost.core.views.preview import Preview, PreviewHolder, PreviewWait, preview
from roost_cli.inputs import cluster_file
from roost_cli.inputs.cluster_file import FileFinding
from roost_cli.inputs.source import ClusterSource

MAX_JSON_WORKERS = 1_000_000
_NODES_PER_WRITE = 1000


def plan(source: ClusterSource, workload_file: Path | None, *, everything: bool, json: bool) -> int:
    """Show what a workload would launch. Return 1 if the file has errors or work would wait."""
    cluster_file.check_stdin_is_read_once(source.file, source.prices, source.queues, workload_file)
    loaded = cluster_file.load(source)
    findings = loaded.findings
    cluster_file.report(findings)
    cluster = loaded.cluster()
    if cluster.launch_ms:
        line = cluster.type_lines[next(iter(cluster.launch_ms))]
        ignored = Finding(Severity.WARNING, line, "plan ignores launch_s", "Use `roost simulate`.")
        findings = [*findings, FileFinding(loaded.file, ignored)]
        cluster_file.report(findings[-1:])
    workload = list(cluster.workload)
    if workload_file is not None:
        name = source_name(workload_file)
        workload, about_workload = read_workload(read_content(workload_file, SIZE_FACTOR), name)
        more = [FileFinding(name, finding) for finding in about_workload]
        cluster_file.report(more)
        findings = findings + more
    result, errors = preview(cluster.spec, workload), cluster_file.count_errors(findings)
    if json:
        if (workers := sum(result.launch.values())) > MAX_JSON_WORKERS:
            raise InvalidInput(
                f"the plan has {workers:,} workers, and --json lists at most "
                f"{MAX_JSON_WORKERS:,}: leave --json out to see equal nodes folded together"
            )
        sys.stdout.writelines(_json(result, findings))
    else:
        from roost_cli.output.display import show
        from roost_cli.pages.plan_page import PlanPage

        page = PlanPage(cluster.spec, workload, result, everything)
        show(*page.parts(own_workload=workload_file is None, errors=errors))
    return 1 if errors or result.waiting else 0


def _json(result: Preview, findings: Sequence[FileFinding]) -> Iterator[str]:
    """Yield the JSON in pieces, with a line for each node.

    Equal nodes are encoded once, so that a million cost only their writing.
    """
    fields = {
        "launch": result.launch,
        "price_per_hour": None if result.price_micros is None else result.price_micros / MICROS,
        "waiting": list(map(_waiting_json, result.waiting)),
        "assumed_memory": result.assumed_memory,
        "findings": [found.to_json() for found in findings],
    }
    yield dumps(fields, indent=2).removesuffix("\n}") + ',\n  "nodes": [\n    '
    for equal in result.nodes:
        line = dumps({"type": equal.node_type, "holds": list(map(_held_json, equal.holds))})
        # The head is the first entry and a single node, so every other follows a comma.
        line = line if equal.head else f",\n    {line}"
        for written in range(0, equal.nodes, _NODES_PER_WRITE):
            yield line * min(equal.nodes - written, _NODES_PER_WRITE)
    yield "\n  ]\n}\n"


def _held_json(held: PreviewHolder) -> dict[str, object]:
    place = {} if held.bundle is None else {"copy": held.copy, "bundle": held.bundle}
    return {"demand": held.demand, **place, "count": held.times}


def _waiting_json(waits: PreviewWait) -> dict[str, object]:
    return {
        "demand": waits.demand,
        "count": waits.times,
        "reason": waits.code,
        "outlook": waits.outlook,
        "detail": waits.detail,
        "fix": waits.fix,
    }
