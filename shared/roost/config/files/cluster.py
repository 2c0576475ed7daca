"""Reads a cluster file: detects its format, and hands it to that format's reader.

The CLI calls this. It is the only module of the package that opens a user's file or reads stdin.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from roost.config.cluster_config import ClusterConfig, FileReading
from roost.config.documents import MAX_BYTES, parse_documents
from roost.config.errors import Unreadable
from roost.config.files.consolidation import read_consolidation
from roost.config.files.queues import Queues
from roost.config.findings import Severity
from roost.config.kuberay import helm, legacy_helm, manifests
from roost.config.launcher import cluster as launcher
from roost.config.value import YamlValue

STDIN = "-"
_LAUNCHER_MARKER_KEYS = {"available_node_types", "head_node_type", "cluster_name", "provider"}


def source_name(path: Path) -> str:
    """Return the name by which messages call a file."""
    return "stdin" if str(path) == STDIN else str(path)


def read_content(path: Path, size_factor: int = 1) -> bytes:
    """Return the bytes of a file, or of stdin for `-`.

    Reading stops one byte past the limit on size, which is enough for the parser to refuse it.
    """
    source = source_name(path)
    try:
        if str(path) != STDIN:
            with path.open("rb") as file:
                return file.read(MAX_BYTES * size_factor + 1)
        if sys.stdin is None:
            raise Unreadable(source, None, "cannot read it: it is closed")
        return sys.stdin.buffer.read(MAX_BYTES * size_factor + 1)
    except IsADirectoryError:
        raise Unreadable(source, None, "this is a folder: name the file in it") from None
    except OSError as error:
        raise Unreadable(source, None, f"cannot read it: {error.strerror}") from None


def read_clusters_file(path: Path) -> FileReading:
    return read_clusters(read_content(path), source_name(path))


def read_clusters(content: bytes, source: str) -> FileReading:
    """Return a file's clusters, and its findings by line. Errors call the file `source`."""
    documents = parse_documents(content, source, is_ignored=manifests.is_foreign)
    if not documents:
        raise Unreadable(source, None, "it is empty")
    if any(map(manifests.is_manifest, documents)):
        clusters, findings = manifests.read(documents)
    elif len(documents) > 1:
        raise documents[1].error("a second document starts here, but this kind of file holds one")
    else:
        read = _reader_of(documents[0])
        clusters, findings = read(documents[0])
        if read is launcher.read:
            queues = Queues.of(documents[0])
            findings += queues.warnings(clusters[0].spec)
            spec = replace(clusters[0].spec, consolidation=read_consolidation(documents[0]))
            clusters = [clusters[0]._replace(spec=queues.applied_to(spec))]
    return FileReading(clusters, sorted(dict.fromkeys(findings), key=lambda finding: finding.line))


def read_cluster(content: bytes, source: str) -> ClusterConfig:
    """Return a file's only cluster. Raise `Unreadable` if there is an error, or not exactly one."""
    clusters, findings = read_clusters(content, source)
    for finding in findings:
        if finding.severity is Severity.ERROR:
            raise Unreadable(source, finding.line, finding.message)
    if len(clusters) != 1:
        raise Unreadable(source, None, f"it has {len(clusters)} clusters, where one is needed")
    return clusters[0]


def _reader_of(document: YamlValue) -> Callable[[YamlValue], FileReading]:
    """Return the reader for a document that is not a Kubernetes manifest.

    Launcher files and Helm values may leave out almost anything, so any one marker key decides.
    """
    keys = document.entries().keys()
    if keys & _LAUNCHER_MARKER_KEYS:
        return launcher.read
    if keys & set(legacy_helm.MARKER_KEYS):
        return legacy_helm.read
    if keys & set(helm.MARKER_KEYS):
        return helm.read
    if keys & {"spec", "headGroupSpec", "workerGroupSpecs"}:
        raise document.error("this looks like part of a manifest: it needs a kind, with a spec")
    if keys & {"tasks", "groups"}:
        raise document.error("this is a workload: give it to `roost plan`, after the cluster file")
    return launcher.read
