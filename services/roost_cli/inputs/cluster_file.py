"""Loads a cluster file for a command, applies --prices, --queues and --pick, and reports findings.

`roost.config` does the parsing. A finding is an error or a warning about one line of a file.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from roost.config.cluster_config import ClusterConfig
from roost.config.files.cluster import STDIN, read_clusters_file, read_content, source_name
from roost.config.files.prices import Prices
from roost.config.files.queues import Queues
from roost.config.findings import Finding, Severity
from roost.config.review import review
from roost.core.model.errors import InvalidInput
from roost.core.model.providers import PROCESS_PROVIDER, PROVIDERS, cannot_launch
from roost.core.model.spec import ClusterSpec
from roost_cli.inputs.source import ClusterSource
from roost_cli.output.messages import report_error, warn


class FileFinding(NamedTuple):
    """A finding, with the name of the file that it is about."""

    file: str
    finding: Finding

    @property
    def place(self) -> str:
        return f"{self.file}:{self.finding.line}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self.finding) | {"file": self.file}


class LoadedFile(NamedTuple):
    """The clusters that a file describes, and the findings about it, its prices and queues."""

    file: str
    clusters: list[ClusterConfig]
    findings: list[FileFinding]

    def cluster(self) -> ClusterConfig:
        """Return the cluster that a command acts on. Raises unless there is exactly one."""
        if not self.clusters:
            raise InvalidInput(f"{self.file} describes no cluster")
        if len(self.clusters) > 1:
            raise InvalidInput(
                f"{self.file} has {len(self.clusters)} clusters: choose with --pick and a name or "
                f"number from {_listed(self.clusters)}"
            )
        return self.clusters[0]


def load(source: ClusterSource) -> LoadedFile:
    """Read and review the file. This prints nothing, and does not raise for a finding."""
    check_stdin_is_read_once(source.file, source.prices, source.queues)
    file = source_name(source.file)
    clusters, findings = read_clusters_file(source.file)
    about_prices = []
    if source.prices:
        prices_file = source_name(source.prices)
        prices = Prices.read(read_content(source.prices), prices_file)
        specs = [cluster.spec for cluster in clusters]
        about_prices = [FileFinding(prices_file, finding) for finding in prices.warnings(specs)]
        clusters = [cluster._replace(spec=prices.applied_to(cluster.spec)) for cluster in clusters]
    if source.pick is not None and clusters:
        picked = _pick(clusters, source.pick, file)
        findings, clusters = _findings_of(picked, clusters, findings), [picked]
    about_queues = []
    if source.queues:
        queues_file = source_name(source.queues)
        queues = Queues.read(read_content(source.queues), queues_file)
        found = dict.fromkeys(
            each for cluster in clusters for each in queues.warnings(cluster.spec)
        )
        about_queues = [FileFinding(queues_file, finding) for finding in found]
        clusters = [c._replace(spec=queues.applied_to(c.spec)) for c in clusters]
    findings += (finding for cluster in clusters for finding in review(cluster))
    findings.sort(key=lambda finding: finding.line)
    return LoadedFile(
        file,
        clusters,
        [FileFinding(file, finding) for finding in findings] + about_prices + about_queues,
    )


def load_to_run(source: ClusterSource) -> LoadedFile:
    """Load the file, print its findings on stderr, and raise if any is an error."""
    loaded = load(source)
    check_findings(loaded.file, loaded.findings)
    return loaded


def check_findings(file: str, findings: Sequence[FileFinding]) -> None:
    """Print the findings on stderr, and raise if any is an error."""
    report(findings)
    if errors := count_errors(findings):
        them = "the error" if errors == 1 else f"the {errors} errors"
        raise InvalidInput(f"{file} cannot be used until you fix {them} above")


def startable(loaded: LoadedFile, local: bool) -> ClusterSpec:
    """Return the spec to start. With `local`, its nodes are processes on this machine."""
    spec = loaded.cluster().spec
    if local:
        return replace(spec, provider=PROCESS_PROVIDER, provider_config_json="")
    if spec.provider not in PROVIDERS:
        raise InvalidInput(f"{loaded.file}: {cannot_launch(spec.provider)}.")
    return spec


def report(findings: Iterable[FileFinding]) -> None:
    for found in findings:
        say = report_error if found.finding.severity is Severity.ERROR else warn
        say(f"{found.place}: {found.finding.message}. {found.finding.fix}")


def count_errors(findings: Iterable[FileFinding]) -> int:
    return sum(found.finding.severity is Severity.ERROR for found in findings)


def check_stdin_is_read_once(*paths: Path | None) -> None:
    if sum(str(path) == STDIN for path in paths) > 1:
        raise InvalidInput(f"only one file can be {STDIN}, which is stdin")


def _pick(clusters: Sequence[ClusterConfig], wanted: str, file: str) -> ClusterConfig:
    """Return the cluster with this name, or else with this number."""
    matches = [cluster for cluster in clusters if cluster.spec.name == wanted]
    if not matches:
        matches = [cluster for number, cluster in enumerate(clusters, 1) if str(number) == wanted]
    if len(matches) != 1:
        raise InvalidInput(
            f"{file} has {len(matches) or 'no'} clusters named {wanted}: give --pick a "
            f"{'number' if matches else 'name or number'} from {_listed(clusters)}"
        )
    return matches[0]


def _findings_of(
    picked: ClusterConfig, clusters: Sequence[ClusterConfig], findings: list[Finding]
) -> list[Finding]:
    """Return the findings that do not lie in another cluster's part of the file."""

    def owner_line(finding: Finding) -> int:
        return max((c.line for c in clusters if c.line <= finding.line), default=picked.line)

    return [finding for finding in findings if owner_line(finding) == picked.line]


def _listed(clusters: Sequence[ClusterConfig]) -> str:
    return ", ".join(f"{number} ({each.spec.name})" for number, each in enumerate(clusters, 1))
