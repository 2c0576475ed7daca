"""Deploys a RayService's applications, for `up`, `apply` and the Helm chart.

Deploying takes a driver, so this runs `roost.serve._client.manifest` as a child process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roost.config.files.cluster import STDIN
from roost.config.serve_config import ServeConfig
from roost.core.model.escapes import escaped
from roost.core.model.phrases import listed
from roost.state_dir.folder import STATE_DIR_VARIABLE, TLS_CA, TLS_CERT, TLS_KEY, StateDir
from roost.system.errors import ClusterError
from roost_cli.inputs import cluster_file
from roost_cli.inputs.cluster_file import FileFinding, LoadedFile
from roost_cli.output.messages import warn
from roost_cli.pages import status_page

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient

# The driver uploads local folders, and waits for no install.
_DRIVER_TIMEOUT_S = 200


class DeployOutcome(NamedTuple):
    """What Serve was asked to deploy and delete. It may take long to start the applications."""

    applications: list[str]
    # By application: the error that showed at once.
    refused: dict[str, str]
    deleted: list[str]
    url: str | None

    def lines(self) -> Iterator[str]:
        if self.deleted:
            yield f"Deleting {listed(self.deleted)}."
        if coming := [name for name in self.applications if name not in self.refused]:
            place = f" at {self.url}" if self.url else ""
            yield f"Deploying {listed(coming)}{place}: follow that with `roost serve status`."


def deploy(
    loaded: LoadedFile, file: Path, client: "ControlClient", environment: Mapping[str, str]
) -> DeployOutcome | None:
    """Hand the file's applications to Serve. Return None if there is nothing to do.

    Only a RayService has any. An application that fails draws only a warning, as the cluster and
    the other applications go on.
    """
    config = loaded.cluster().serve
    if config is None or not (config.applications or status_page.serve_runs(client.status())):
        return None
    cluster_file.report(FileFinding(loaded.file, finding) for finding in config.ignored_keys)
    outcome = _run_driver(config, file, client.address, environment)
    for name, cause in outcome["refused"].items():
        warn(f"application {name} has failed: {cause}")
    if problem := outcome["proxy_problem"]:
        warn(f"http_options are not in force: {problem}")
    names = list(dict.fromkeys(application.name for application in config.applications))
    return DeployOutcome(names, outcome["refused"], outcome["deleted"], outcome["url"])


def _run_driver(
    config: ServeConfig, file: Path, address: str, environment: Mapping[str, str]
) -> Any:
    """Deploy from a child process, and return the JSON that it prints.

    It is a process of its own, because replicas take their driver's folder and import path.
    """
    state_dir = StateDir.current().path.absolute()
    request = {
        "address": address,
        "applications": config.applications,
        "http_options": config.http_options,
        "target_capacity": config.target_capacity,
        "private_paths": [os.path.realpath(file), os.path.realpath(state_dir)],
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "roost.serve._client.manifest"],
            input=json.dumps(request),
            text=True,
            capture_output=True,
            cwd=file.parent if str(file) != STDIN and file.is_file() else None,
            env=_with_absolute_paths(environment),
            timeout=_DRIVER_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        cause = f"Serve did not take them within {_DRIVER_TIMEOUT_S} s"
    else:
        if not done.returncode:
            print(escaped(done.stderr, keep="\n"), end="", file=sys.stderr)
            return json.loads(done.stdout.splitlines()[-1])
        cause = done.stderr.strip().rpartition("\n")[2]
    raise ClusterError(f"the applications were not deployed: {cause}. Try `roost apply` again.")


def _with_absolute_paths(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with its paths made absolute, for a driver in another folder."""
    names = [
        STATE_DIR_VARIABLE,
        "PYTHONPATH",
        *(each.variable for each in (TLS_CA, TLS_CERT, TLS_KEY)),
    ]
    result = dict(environment)
    for name in names:
        if value := environment.get(name):
            paths = (os.path.abspath(os.path.expanduser(p)) for p in value.split(os.pathsep))
            result[name] = os.pathsep.join(paths)
    return result
