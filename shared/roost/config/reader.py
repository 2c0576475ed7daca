"""From a file to a cluster spec: finds the format, and hands the file to its reader."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from roost.config import launcher
from roost.config.documents import MAX_BYTES, parse_documents
from roost.config.findings import Finding, Unreadable
from roost.config.value import Value
from roost.core.spec import ClusterSpec


class Reading(NamedTuple):
    spec: ClusterSpec
    # In the order of their lines.
    findings: list[Finding]


class _Format(NamedTuple):
    name: str
    # Any one of these at the top level gives the format away.
    keys: tuple[str, ...]
    read: Callable[[Value], tuple[ClusterSpec, list[Finding]]] | None = None


_LAUNCHER = _Format("Ray's cluster-launcher YAML", ("available_node_types",), launcher.read)
_FORMATS = (
    _LAUNCHER,
    _Format("a Kubernetes manifest", ("apiVersion", "kind")),
    _Format("Helm values", ("podTypes", "headPodType", "head", "worker", "additionalWorkerGroups")),
    _Format("a launcher file from before Ray 2.0", ("head_node", "worker_nodes")),
)


def read_cluster_file(path: Path) -> Reading:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise Unreadable(str(path), None, "this is a folder: name the cluster file in it") from None
    except OSError as error:
        raise Unreadable(str(path), None, f"cannot read it: {error.strerror}") from None
    return read_cluster(content, str(path))


def read_cluster(content: bytes, source: str) -> Reading:
    """`source` names the content in errors."""
    documents = parse_documents(content, source)
    if not documents:
        raise Unreadable(source, None, "it is empty: a cluster file needs available_node_types")
    first, *others = documents
    keys = first.entries().keys()
    found = next((form for form in _FORMATS if not keys.isdisjoint(form.keys)), _LAUNCHER)
    if found.read is None:
        raise first.error(
            f"this looks like {found.name}, which Roost does not read: give it "
            f"{_LAUNCHER.name}, with available_node_types"
        )
    if others:
        raise others[0].error("a second document starts here, but a cluster file holds one")
    spec, findings = found.read(first)
    return Reading(spec, sorted(findings, key=lambda finding: finding.line))
