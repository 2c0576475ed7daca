"""The result of reading a cluster file, which is the same for every format."""

from collections.abc import Mapping
from typing import NamedTuple

from roost.config.findings import Finding
from roost.config.manifest_job import ManifestJob
from roost.config.serve_config import ServeConfig
from roost.config.value import YamlValue
from roost.core.model.gang import Gang
from roost.core.model.spec import MAX_WORKERS, ClusterSpec
from roost.core.model.workload import WorkloadGroups, WorkloadTasks


class FileMount(NamedTuple):
    """One entry of `file_mounts` or `cluster_synced_files`."""

    # The path on a node, and the path on the head. Either may start with `~`.
    target: str
    source: str
    location: YamlValue
    # True for `cluster_synced_files`, whose entries are skipped if they are missing, as under Ray.
    optional: bool = False


class FileMounts(NamedTuple):
    """The files that every machine gets."""

    mounts: tuple[FileMount, ...] = ()
    # rsync's patterns for what to leave out, and the names of files that hold more patterns.
    excludes: tuple[str, ...] = ()
    filter_files: tuple[str, ...] = ()


class ClusterConfig(NamedTuple):
    """One cluster of a file: its spec, and what else the file says about it."""

    spec: ClusterSpec
    line: int
    # The format's name, for display.
    format: str
    # Set only for KubeRay's formats.
    gang: Gang | None = None
    # What the file itself runs: Serve replicas, or a job's entrypoint. Names are unique.
    workload: tuple[WorkloadTasks | WorkloadGroups, ...] = ()
    # The line that declares each node type.
    type_lines: Mapping[str, int] = {}
    # What a RayService deploys.
    serve: ServeConfig | None = None
    # True if some group states no CPU, so that under KubeRay its nodes would detect theirs.
    detects_cpu: bool = False
    # What a RayJob submits.
    job: ManifestJob | None = None
    # By node type: how long a launch takes in a simulation, where the file says so.
    launch_ms: Mapping[str, int] = {}
    # What a cloud's machines get from the head.
    file_mounts: FileMounts = FileMounts()

    @property
    def max_workers(self) -> int:
        """The cluster's cap, for display. KubeRay has none, so there it is the groups' sum."""
        if self.gang is None:
            return self.spec.max_workers
        return min(sum(each.maximum for each in self.spec.ranges.values()), MAX_WORKERS)


class FileReading(NamedTuple):
    """The clusters of a file, and the findings about it.

    If a finding is an error, the spec has been clamped: it can be shown, but must not be run.
    """

    clusters: list[ClusterConfig]
    findings: list[Finding]
