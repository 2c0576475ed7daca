"""Reads what a RayJob adds to its cluster: the entrypoint's resources and the submitter pod."""

from collections.abc import Iterator, Mapping

from roost.config.documents import parse_embedded
from roost.config.findings import Finding, error_finding, warning
from roost.config.kuberay.demands import ManifestDemand, units_of
from roost.config.kuberay.installs import environment_installs
from roost.config.kuberay.pods import pod_findings, read_pod
from roost.config.kuberay.start_params import json_amounts
from roost.config.value import YamlValue
from roost.core.model.quantities import CPU, GPU, ONE
from roost.core.model.shapes import Shape
from roost.core.model.spelling import closest
from roost.core.model.workload import WorkloadTasks

JOB_KEYS = (
    *("rayClusterSpec", "clusterSelector", "entrypoint", "entrypointNumCpus", "entrypointNumGpus"),
    *("entrypointResources", "runtimeEnvYAML", "runtimeEnv", "submissionMode", "suspend"),
    *("submitterPodTemplate", "submitterConfig", "shutdownAfterJobFinishes", "backoffLimit"),
    *("ttlSecondsAfterFinished", "activeDeadlineSeconds", "preRunningDeadlineSeconds", "jobId"),
    *("metadata", "managedBy", "deletionStrategy", "deletionPolicy"),
)
_DEFAULT_SUBMITTER = {"cpu": ONE // 2, "memory": 200 * 2**20 * ONE}
_OWN_POD, _SIDECAR = "K8sJobMode", "SidecarMode"
_MODES = (_OWN_POD, _SIDECAR, "HTTPMode", "InteractiveMode")


def submitter(job: YamlValue) -> Mapping[str, int]:
    """Return what the job's submitter requests of Kubernetes. Two modes have no submitter."""
    mode, template = job["submissionMode"].text(_OWN_POD), job["submitterPodTemplate"]
    if mode == _OWN_POD and template.content:
        return read_pod(template).effective_requests
    return _DEFAULT_SUBMITTER if mode in (_OWN_POD, _SIDECAR) else {}


def entrypoint(job: YamlValue) -> ManifestDemand:
    """Return the resources that the job's entrypoint needs, as a demand."""
    cpus, gpus = job["entrypointNumCpus"], job["entrypointNumGpus"]
    custom = job["entrypointResources"]
    amounts = {name: each.units for name, each in json_amounts(custom, custom.text()).items()}
    amounts |= {name: units_of(value) for name, value in ((CPU, cpus), (GPU, gpus)) if value.given}
    location = next((value for value in (cpus, gpus, custom) if value.given), job["entrypoint"])
    with (gpus if gpus.given else location).locating_errors():
        return ManifestDemand(
            WorkloadTasks("entrypoint", Shape.of(amounts)), location, "the job's entrypoint"
        )


def job_findings(job: YamlValue) -> Iterator[Finding]:
    """Yield the mistakes in a RayJob's own settings, apart from its cluster."""
    yield from environment_installs(parse_embedded(job["runtimeEnvYAML"]), "the job's work")
    if (mode := job["submissionMode"].text(_OWN_POD)) not in _MODES:
        meant = closest(mode, _MODES) or f"one of {', '.join(_MODES)}"
        message = f"submissionMode is {mode!r}, which the operator does not know"
        yield error_finding(job["submissionMode"], message, f"Write {meant}.")
    if job["submitterPodTemplate"].content:
        yield from pod_findings(read_pod(job["submitterPodTemplate"]), "the submitter")
    if job["clusterSelector"].content and job["rayClusterSpec"].given:
        yield warning(
            job["clusterSelector"],
            "with a clusterSelector, KubeRay runs the job on that cluster, and not on the one "
            "under rayClusterSpec",
            "Remove one of the two.",
        )
