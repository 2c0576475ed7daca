"""`roost check` shows what a cluster file means, and its mistakes. It needs no cluster."""

from collections.abc import Mapping
from typing import Any

from roost.config.cluster_config import ClusterConfig
from roost.core.model.gang import Gang, Totals
from roost.core.model.quantities import ONE, to_number
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec, NodeType, QueueSpec
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource
from roost_cli.output.messages import print_json


def check(source: ClusterSource, *, json: bool) -> int:
    loaded = cluster_file.load(source)
    loaded.findings.extend(file_mounts.findings_of(loaded))
    if json:
        findings = [found.to_json() for found in loaded.findings]
        print_json({"clusters": list(map(_cluster_json, loaded.clusters)), "findings": findings})
    else:
        from roost_cli.output.display import show
        from roost_cli.pages.check_page import check_page

        show(*check_page(loaded))
    return 1 if cluster_file.count_errors(loaded.findings) else 0


def _cluster_json(cluster: ClusterConfig) -> dict[str, Any]:
    spec = cluster.spec
    content = {
        "name": spec.name,
        "line": cluster.line,
        "autoscaling": spec.autoscaling,
        "max_workers": cluster.max_workers,
        "head": spec.head_type,
        "node_types": {each.name: _node_type_json(each, spec) for each in spec.node_types},
        "queues": {name: _queue_json(each) for name, each in spec.queue_specs.items()},
    }
    return content | ({"gang": _gang_json(cluster.gang)} if cluster.gang else {})


def _node_type_json(node_type: NodeType, spec: ClusterSpec) -> dict[str, Any]:
    workers, price = spec.ranges[node_type.name], node_type.price_micros
    return {
        "resources": _numbers(node_type.resources),
        "detects_memory": node_type.detects_memory,
        "labels": node_type.labels,
        "hosts": node_type.hosts,
        "suspended": node_type.suspended,
        "min_workers": workers.minimum,
        "max_workers": workers.maximum,
        "initial_workers": workers.initial,
        "price": None if price is None else price / MICROS,
    }


def _queue_json(queue: QueueSpec) -> dict[str, Any]:
    amounts = {"guaranteed": _numbers(queue.guaranteed), "limit": _numbers(queue.limit)}
    return amounts | {"weight": to_number(queue.weight)}


def _gang_json(gang: Gang) -> dict[str, Any]:
    def totals(each: Totals) -> dict[str, Any] | None:
        if each.members == MAX_WORKERS:
            return None
        return {"members": each.members, "pods": each.pods, "resources": _numbers(each.resources)}

    return {
        "min_member": gang.min_member,
        "min_resources": _numbers(gang.min_resources),
        "minimum": totals(gang.minimum),
        "desired": totals(gang.desired),
        "maximum": totals(gang.maximum),
    }


def _numbers(amounts: Mapping[str, int]) -> dict[str, float]:
    """Convert units to numbers. Whole ones stay integers, as a float cannot hold every size."""
    return {name: to_number(n) if n % ONE else n // ONE for name, n in amounts.items()}
