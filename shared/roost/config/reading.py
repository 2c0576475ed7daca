"""What reading a cluster file gives, whatever its format."""

from collections.abc import Mapping
from typing import NamedTuple

from roost.config.findings import Finding
from roost.config.kuberay.applications import ServeConfig
from roost.core.model.gang import Gang
from roost.core.model.spec import MAX_WORKERS, ClusterSpec
from roost.core.model.workload import WorkloadGroups, WorkloadTasks


class ClusterConfig(NamedTuple):
    spec: ClusterSpec
    line: int
    # For people.
    format: str
    gang: Gang | None = None
    # What the file itself runs: Serve replicas, or a job's entrypoint. Names are unique.
    workload: tuple[WorkloadTasks | WorkloadGroups, ...] = ()
    # The line that declares each node type.
    type_lines: Mapping[str, int] = {}
    # What a RayService deploys.
    serve: ServeConfig | None = None
    # Whether some group states no CPU, which under KubeRay its nodes then detect.
    detects_cpu: bool = False

    @property
    def max_workers(self) -> int:
        """The cap to show. KubeRay has none of its own: it is what the groups add up to."""
        if self.gang is None:
            return self.spec.max_workers
        return min(sum(each.maximum for each in self.spec.ranges.values()), MAX_WORKERS)


class FileReading(NamedTuple):
    """With a finding that is an error, a spec is clamped: fit to be shown, but not to be run."""

    clusters: list[ClusterConfig]
    findings: list[Finding]
