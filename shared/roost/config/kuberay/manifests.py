"""Finds KubeRay's kinds among a file's Kubernetes objects, and reads each one's cluster.

Objects may stand alone, in lists or in several documents. Those of other kinds are ignored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from roost.config.cluster_config import ClusterConfig, FileReading
from roost.config.documents import parse_embedded
from roost.config.errors import Unreadable
from roost.config.findings import Finding, warning
from roost.config.keys import misspelt_keys, required, unused_keys
from roost.config.kuberay import job
from roost.config.kuberay.cluster import CLUSTER_KEYS, name_of, read_cluster_spec
from roost.config.kuberay.demands import ManifestDemand, fit_findings
from roost.config.kuberay.serve import read_serve_config
from roost.config.value import YamlValue
from roost.core.model.spelling import closest

_OBJECT_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")
_SERVICE_KEYS = (
    *("rayClusterConfig", "serveConfigV2", "serveConfig", "serveService", "upgradeStrategy"),
    *("serviceUnhealthySecondThreshold", "deploymentUnhealthySecondThreshold", "managedBy"),
    *("excludeHeadPodFromServeSvc", "rayClusterDeletionDelaySeconds", "suspend"),
)
_CRON_KEYS = ("jobTemplate", "schedule", "timeZone", "suspend")
# The keys that describe a cluster, and are lost if they are one level too high.
_CLUSTER_ONLY_KEYS = (
    "headGroupSpec",
    "workerGroupSpecs",
    "enableInTreeAutoscaling",
    "autoscalerOptions",
    "rayVersion",
)


def is_manifest(document: YamlValue) -> bool:
    return isinstance(document.content, dict) and any(
        key in document.content for key in ("apiVersion", "kind")
    )


def is_foreign(section: YamlValue) -> bool:
    """True if this is an object of a kind that is not KubeRay's, and so is ignored."""
    kind = section["kind"].content
    return isinstance(kind, str) and kind not in ("", *_READERS) and not kind.endswith("List")


def read(documents: Sequence[YamlValue]) -> FileReading:
    objects = [found for document in documents for found in _objects(document)]
    readings = [_read_object(kind, found) for kind, found in objects if kind in _READERS]
    if not readings:
        kinds = ", ".join(list(dict.fromkeys(kind for kind, _ in objects))[:5]) or "an empty list"
        cause = f"it has none of KubeRay's kinds ({', '.join(_READERS)}): only {kinds}"
        raise Unreadable(documents[0].source, documents[0].line, cause)
    return FileReading(
        [cluster for reading in readings for cluster in reading.clusters],
        [finding for reading in readings for finding in reading.findings],
    )


def _objects(section: YamlValue, listed_kind: str = "") -> Iterator[tuple[str, YamlValue]]:
    """Yield each object with its kind, unpacking lists.

    The API leaves the kind out of the items of a list such as RayClusterList: `listed_kind` is it.
    """
    if not isinstance(section.content, dict):
        return
    if not (kind := section["kind"].text(listed_kind)):
        if is_manifest(section) or section["spec"].given:
            required(section, "kind")
    elif kind.endswith("List"):
        for item in section["items"].items():
            # An item is named as it would be alone.
            yield from _objects(replace(item, path=""), kind.removesuffix("List"))
    elif kind not in _READERS and (meant := closest(kind, _READERS, cutoff=0.85)):
        raise section["kind"].error(f"{kind} is not a kind that KubeRay has: write {meant}")
    else:
        yield kind, section


def _read_object(kind: str, section: YamlValue) -> FileReading:
    if section["apiVersion"].text().startswith("cluster.ray.io/"):
        raise section["apiVersion"].error(
            "this is for the operator that came before KubeRay: give Roost the Helm values that "
            "it was made from"
        )
    clusters, findings = _READERS[kind](section, required(section, "spec"))
    misplaced = dict.fromkeys(
        (*CLUSTER_KEYS, *_SERVICE_KEYS, *job.JOB_KEYS), "Indent it under spec."
    )
    return FileReading(clusters, [*findings, *unused_keys(section, _OBJECT_KEYS, misplaced)])


def _ray_cluster(manifest: YamlValue, spec: YamlValue) -> FileReading:
    cluster, findings = read_cluster_spec(manifest, spec, "KubeRay RayCluster")
    return FileReading([cluster], findings)


def _ray_service(manifest: YamlValue, spec: YamlValue) -> FileReading:
    cluster, findings = read_cluster_spec(
        manifest, required(spec, "rayClusterConfig"), "KubeRay RayService"
    )
    serve, demands, found = read_serve_config(parse_embedded(spec["serveConfigV2"]))
    findings += [*found, *_outer_findings(spec, _SERVICE_KEYS, "rayClusterConfig")]
    if (old := spec["serveConfig"]).content:
        findings.append(warning(old, f"{old.name} has no effect", "Rewrite it as serveConfigV2."))
    return _with_workload(cluster._replace(serve=serve), demands, findings)


def _ray_job(manifest: YamlValue, spec: YamlValue) -> FileReading:
    """Read a RayJob as its cluster, with its entrypoint as the workload."""
    findings = [*job.job_findings(spec), *_outer_findings(spec, job.JOB_KEYS, "rayClusterSpec")]
    if spec["clusterSelector"].content and not spec["rayClusterSpec"].given:
        elsewhere = warning(
            spec["clusterSelector"],
            f"job {name_of(manifest['metadata'])} has no cluster of its own: it runs on the one "
            "that clusterSelector names",
            "Give Roost that cluster's manifest.",
        )
        return FileReading([], [*findings, elsewhere])
    section = required(spec, "rayClusterSpec")
    cluster, found = read_cluster_spec(manifest, section, "KubeRay RayJob", job.submitter(spec))
    cluster = cluster._replace(job=job.submitted_job(spec, name_of(manifest["metadata"])))
    return _with_workload(cluster, [job.entrypoint(spec)], findings + found)


def _ray_cron_job(manifest: YamlValue, spec: YamlValue) -> FileReading:
    clusters, findings = _ray_job(manifest, required(spec, "jobTemplate"))
    findings += _outer_findings(spec, _CRON_KEYS, "jobTemplate.rayClusterSpec")
    clusters = [each._replace(format="KubeRay RayCronJob", job=None) for each in clusters]
    return FileReading(clusters, findings)


def _with_workload(
    cluster: ClusterConfig, demands: list[ManifestDemand], findings: list[Finding]
) -> FileReading:
    """Add the manifest's own demands to its cluster, and check that they fit."""
    workload = tuple(demand.entry for demand in demands if demand.entry.times)
    findings += fit_findings(cluster.spec, demands, cluster.detects_cpu)
    return FileReading([cluster._replace(workload=workload)], findings)


def _outer_findings(spec: YamlValue, known: Sequence[str], cluster_key: str) -> Iterator[Finding]:
    """Yield warnings about the spec of a kind that has its cluster under `cluster_key`.

    These kinds gain keys with each release of KubeRay, so only misspelt keys count as unknown.
    """
    yield from misspelt_keys(spec, known)
    for key in _CLUSTER_ONLY_KEYS:
        if spec[key].given:
            message = f"{spec[key].name} has no effect"
            yield warning(spec[key], message, f"Move it under {cluster_key}.")
    if spec["suspend"].flag():
        yield warning(
            spec["suspend"],
            f"with {spec['suspend'].name}, KubeRay starts nothing: the cluster is shown as it will "
            "be once resumed",
            "Remove it, unless a queue resumes it for you.",
        )


_READERS: dict[str, Callable[[YamlValue, YamlValue], FileReading]] = {
    "RayCluster": _ray_cluster,
    "RayService": _ray_service,
    "RayJob": _ray_job,
    "RayCronJob": _ray_cron_job,
}
