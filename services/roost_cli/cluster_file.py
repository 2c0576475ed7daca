"""Reading a cluster file for a command."""

from dataclasses import replace
from pathlib import Path

from roost.config.reader import Reading, read_cluster_file
from roost.core.errors import InvalidInput
from roost.core.spec import PROCESS_PROVIDER, ClusterSpec
from roost_cli.messages import warn


def read(file: Path) -> Reading:
    """Findings go to stderr."""
    reading = read_cluster_file(file)
    for finding in reading.findings:
        warn(f"{file}:{finding.line}: {finding.message}. {finding.fix}")
    return reading


def startable(spec: ClusterSpec, file: Path, local: bool) -> ClusterSpec:
    if spec.provider == PROCESS_PROVIDER:
        return spec
    if not local:
        raise InvalidInput(
            f"{file} names the provider {spec.provider}, but Roost launches only local processes. "
            "Add --local to rehearse its nodes on this machine. Machines of your own can then "
            "join by hand with `roost raylet --address HEAD`."
        )
    return replace(spec, provider=PROCESS_PROVIDER, provider_config_json="")
