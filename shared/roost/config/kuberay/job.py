"""Reads what a RayJob adds to its cluster: the entrypoint and the submitter pod."""

from collections.abc import Iterator, Mapping

from roost.config.documents import parse_embedded
from roost.config.findings import Finding, error_finding, warning
from roost.config.kuberay.demands import ManifestDemand, units_of
from roost.config.kuberay.installs import environment_installs
from roost.config.kuberay.pods import pod_findings, read_pod
from roost.config.kuberay.start_params import json_amounts
from roost.config.manifest_job import ManifestJob
from roost.config.value import YamlValue
from roost.core.model.crash_loops import MAX_JOB_RETRIES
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
_OWN_POD, _SIDECAR, _INTERACTIVE = "K8sJobMode", "SidecarMode", "InteractiveMode"
_MODES = (_OWN_POD, _SIDECAR, "HTTPMode", _INTERACTIVE)
# The keys that KubeRay acts on and Roost does not, each with what to do instead.
_IGNORED = {
    **dict.fromkeys(
        ("shutdownAfterJobFinishes", "deletionStrategy", "deletionPolicy"),
        "Idle workers leave by themselves. End the cluster when the job is done.",
    ),
    "activeDeadlineSeconds": "Put `timeout SECONDS` before the entrypoint's command.",
    "preRunningDeadlineSeconds": "Cancel the job if it waits for too long.",
    "runtimeEnv": "Rewrite it as runtimeEnvYAML.",
}


def submitter(job: YamlValue) -> Mapping[str, int]:
    """Return what the job's submitter requests of Kubernetes. Two modes have no submitter."""
    mode, template = job["submissionMode"].text(_OWN_POD), job["submitterPodTemplate"]
    if mode == _OWN_POD and template.content:
        return read_pod(template).effective_requests
    return _DEFAULT_SUBMITTER if mode in (_OWN_POD, _SIDECAR) else {}


def entrypoint(job: YamlValue) -> ManifestDemand:
    """Return the resources that the job's entrypoint needs, as a demand."""
    tasks = WorkloadTasks("entrypoint", _shape(job))
    return ManifestDemand(tasks, _location(job), "the job's entrypoint")


def _location(job: YamlValue) -> YamlValue:
    stated = (job[key] for key in ("entrypointNumCpus", "entrypointNumGpus", "entrypointResources"))
    return next((value for value in stated if value.given), job["entrypoint"])


def _shape(job: YamlValue) -> Shape:
    cpus, gpus = job["entrypointNumCpus"], job["entrypointNumGpus"]
    custom = job["entrypointResources"]
    amounts = {name: each.units for name, each in json_amounts(custom, custom.text()).items()}
    amounts |= {name: units_of(value) for name, value in ((CPU, cpus), (GPU, gpus)) if value.given}
    with (gpus if gpus.given else _location(job)).locating_errors():
        return Shape.of(amounts)


def submitted_job(job: YamlValue, name: str) -> ManifestJob | None:
    """Return what is submitted to the job's own cluster, or None where KubeRay would not."""
    is_held = job["suspend"].flag() or job["submissionMode"].text() == _INTERACTIVE
    if is_held or job["clusterSelector"].content or not job["entrypoint"].text().strip():
        return None
    return ManifestJob(
        submission_id=job["jobId"].text(name),
        entrypoint=job["entrypoint"].text(),
        shape=_shape(job),
        runtime_env=parse_embedded(job["runtimeEnvYAML"]),
        metadata={key: value.text() for key, value in job["metadata"].entries().items()},
        retries=min(int(job["backoffLimit"].number()), MAX_JOB_RETRIES),
        ignored_keys=[
            warning(job[key], f"{job[key].name} has no effect in Roost", fix)
            for key, fix in _IGNORED.items()
            if job[key].plain()
        ],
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
