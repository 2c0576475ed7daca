"""From a file to cluster specs: finds the format, and hands the file to its reader."""

import sys
from collections.abc import Callable
from pathlib import Path

from roost.config import launcher
from roost.config.documents import MAX_BYTES, parse_documents
from roost.config.findings import Severity, Unreadable
from roost.config.kuberay import helm, legacy_helm, manifests
from roost.config.reading import ClusterConfig, FileReading
from roost.config.value import YamlValue

STDIN = "-"
_LAUNCHER_MARKS = {"available_node_types", "head_node_type", "cluster_name", "provider"}


def source_name(path: Path) -> str:
    return "stdin" if str(path) == STDIN else str(path)


def read_content(path: Path) -> bytes:
    """A file, or stdin for `-`. It stops one byte past the limit, which is enough to refuse it."""
    source = source_name(path)
    try:
        if str(path) != STDIN:
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        if sys.stdin is None:
            raise Unreadable(source, None, "cannot read it: it is closed")
        return sys.stdin.buffer.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise Unreadable(source, None, "this is a folder: name the file in it") from None
    except OSError as error:
        raise Unreadable(source, None, f"cannot read it: {error.strerror}") from None


def read_clusters_file(path: Path) -> FileReading:
    return read_clusters(read_content(path), source_name(path))


def read_clusters(content: bytes, source: str) -> FileReading:
    """`source` names the content in errors. Findings come in the order of their lines."""
    documents = parse_documents(content, source, unread=manifests.is_foreign)
    if not documents:
        raise Unreadable(source, None, "it is empty")
    if any(map(manifests.is_manifest, documents)):
        clusters, findings = manifests.read(documents)
    elif len(documents) > 1:
        raise documents[1].error("a second document starts here, but this kind of file holds one")
    else:
        clusters, findings = _reader_of(documents[0])(documents[0])
    return FileReading(clusters, sorted(dict.fromkeys(findings), key=lambda finding: finding.line))


def read_cluster(content: bytes, source: str) -> ClusterConfig:
    """The one cluster of a file that has no error."""
    clusters, findings = read_clusters(content, source)
    for finding in findings:
        if finding.severity is Severity.ERROR:
            raise Unreadable(source, finding.line, finding.message)
    if len(clusters) != 1:
        raise Unreadable(source, None, f"it has {len(clusters)} clusters, where one is needed")
    return clusters[0]


def _reader_of(document: YamlValue) -> Callable[[YamlValue], FileReading]:
    """Launcher files and Helm values may leave out almost anything, so any one key can tell."""
    keys = document.entries().keys()
    if keys & _LAUNCHER_MARKS:
        return launcher.read
    if keys & set(legacy_helm.MARKS):
        return legacy_helm.read
    if keys & set(helm.MARKS):
        return helm.read
    if keys & {"spec", "headGroupSpec", "workerGroupSpecs"}:
        raise document.error("this looks like part of a manifest: it needs a kind, with a spec")
    if keys & {"tasks", "groups"}:
        raise document.error("this is a workload: give it to `roost plan`, after the cluster file")
    return launcher.read
