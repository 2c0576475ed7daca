"""What reading a cluster file gives, whatever its format."""

from typing import NamedTuple

from roost.config.findings import Finding
from roost.core.gang import Gang
from roost.core.spec import ClusterSpec
from roost.core.workload import Groups, Tasks


class Cluster(NamedTuple):
    spec: ClusterSpec
    line: int
    # For people.
    format: str
    gang: Gang | None = None
    # What the file itself runs: Serve replicas, or a job's entrypoint. Names are unique.
    workload: tuple[Tasks | Groups, ...] = ()


class Reading(NamedTuple):
    """With a finding that is an error, a spec is clamped: fit to be shown, but not to be run."""

    clusters: list[Cluster]
    findings: list[Finding]
