"""Deploying a RayService's applications, for `up`, `apply` and the Helm chart."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from roost.config.kuberay.applications import ServeConfig
from roost.config.reader import STDIN
from roost.core.model.escapes import escaped
from roost.core.model.phrases import listed
from roost.state_dir.folder import STATE_DIR_VARIABLE, TLS_CA, TLS_CERT, TLS_KEY, StateDir
from roost.system.errors import ClusterError
from roost_cli.inputs import cluster_file
from roost_cli.inputs.cluster_file import Found, Loaded
from roost_cli.output import status_page
from roost_cli.output.messages import warn

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient

# It uploads local folders, and waits for no install.
_PATIENCE_S = 200


class Deployed(NamedTuple):
    """They have been handed to the cluster, which may take long to start them."""

    applications: list[str]
    # By application: what was wrong at first sight.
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
    loaded: Loaded, file: Path, client: "ControlClient", environment: Mapping[str, str]
) -> Deployed | None:
    """None if there is nothing to do, as for any file but a RayService.

    An application that fails draws only a warning, as the cluster and the others go on.
    """
    config = loaded.cluster().serve
    if config is None or not (config.applications or status_page.serve_runs(client.status())):
        return None
    cluster_file.report(Found(loaded.file, finding) for finding in config.passed_over)
    outcome = _run_driver(config, file, client.address, environment)
    for name, cause in outcome["refused"].items():
        warn(f"application {name} has failed: {cause}")
    if problem := outcome["proxy_problem"]:
        warn(f"http_options are not in force: {problem}")
    names = list(dict.fromkeys(application.name for application in config.applications))
    return Deployed(names, outcome["refused"], outcome["deleted"], outcome["url"])


def _run_driver(
    config: ServeConfig, file: Path, address: str, environment: Mapping[str, str]
) -> Any:
    """In a process of its own, because replicas take their driver's folder and path."""
    state_dir = StateDir.current().path.absolute()
    order = {
        "address": address,
        "applications": config.applications,
        "http_options": config.http_options,
        "target_capacity": config.target_capacity,
        "private_paths": [os.path.realpath(file), os.path.realpath(state_dir)],
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "roost.serve._manifest"],
            input=json.dumps(order),
            text=True,
            capture_output=True,
            cwd=file.parent if str(file) != STDIN and file.is_file() else None,
            env=_with_absolute_paths(environment),
            timeout=_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        cause = f"Serve did not take them within {_PATIENCE_S} s"
    else:
        if not done.returncode:
            print(escaped(done.stderr, keep="\n"), end="", file=sys.stderr)
            return json.loads(done.stdout.splitlines()[-1])
        cause = done.stderr.strip().rpartition("\n")[2]
    raise ClusterError(f"the applications were not deployed: {cause}. Try `roost apply` again.")


def _with_absolute_paths(environment: Mapping[str, str]) -> dict[str, str]:
    """They were meant from this folder, and the driver starts in another."""
    names = [
        STATE_DIR_VARIABLE,
        "PYTHONPATH",
        *(each.variable for each in (TLS_CA, TLS_CERT, TLS_KEY)),
    ]
    return dict(environment) | {
        name: os.pathsep.join(
            os.path.abspath(os.path.expanduser(p)) for p in paths.split(os.pathsep)
        )
        for name in names
        if (paths := environment.get(name))
    }
