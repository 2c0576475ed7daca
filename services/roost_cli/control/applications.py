"""Reaches Serve through a driver, for `roost serve`, `up`, `apply` and the Helm chart.

The GCS knows nothing of Serve. A driver that deploys is a program of its own, because replicas take
their driver's folder and import path.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from roost.config.files.cluster import STDIN
from roost.core.model.escapes import escaped
from roost.core.model.phrases import listed
from roost.state_dir.folder import STATE_DIR_VARIABLE, TLS_CA, TLS_CERT, TLS_KEY, StateDir
from roost.system.errors import ClusterError
from roost_cli.inputs import cluster_file
from roost_cli.inputs.cluster_file import FileFinding, LoadedFile
from roost_cli.inputs.serve_target import ServeTarget
from roost_cli.output.messages import warn
from roost_cli.pages import status_page
from roost_cli.signals import replace_process

if TYPE_CHECKING:
    from roost_cli.control.client import ControlClient

# The driver uploads local folders, and waits for no install.
_DRIVER_TIMEOUT_S = 200
_PYTHON = (sys.executable, "-P", "-m")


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
    target = ServeTarget(config, file, _folder_of(file))
    outcome, problems = hand_over(target, client.address, environment, "roost apply")
    for problem in problems:
        warn(problem)
    return outcome


def hand_over(
    target: ServeTarget, address: str, environment: Mapping[str, str], retry: str
) -> tuple[DeployOutcome, list[str]]:
    """Make Serve run these applications. Return the outcome, and words for what it refused.

    `retry` is the command that an error tells the user to try again.
    """
    reply = _run_driver(target, address, environment, retry)
    names = list(dict.fromkeys(application.name for application in target.config.applications))
    return DeployOutcome(names, reply["refused"], reply["deleted"], reply["url"]), reply["problems"]


def become_driver(target: ServeTarget, address: str | None, blocking: bool) -> NoReturn:
    """Replace this process with the driver of `roost serve run`."""
    request = _request(target, address) | {"blocking": blocking, "is_import_path": not target.file}
    os.environ.update(_with_absolute_paths(os.environ))
    os.chdir(target.app_dir)
    with tempfile.TemporaryFile("w+") as file:
        json.dump(request, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        replace_process([*_PYTHON, "roost.serve._client.foreground", str(file.fileno())])


@contextlib.contextmanager
def as_driver(address: str, verb: str) -> Iterator[None]:
    """Join the cluster for the block, as the driver of `roost serve VERB`."""
    import roost
    from roost.exceptions import RayError

    # This names the driver's job in the cluster's status.
    sys.argv[0] = f"roost serve {verb}"
    try:
        job = roost.init(address, log_to_driver=False, configure_logging=False)
    except (ConnectionError, RayError) as error:
        raise ClusterError(f"`roost serve {verb}` could not join as a driver: {error}") from None
    try:
        with job:
            yield
    except (ConnectionError, RayError) as error:
        raise ClusterError(f"Serve's controller did not answer: {error}") from None


def _request(target: ServeTarget, address: str | None) -> dict[str, Any]:
    config, file = target.config, target.file
    return {
        "address": address,
        "applications": config.applications,
        "http_options": config.http_options,
        "target_capacity": config.target_capacity,
        "paths_start_at": os.path.abspath(_folder_of(file)),
        "private_paths": [os.path.realpath(p) for p in (file, StateDir.current().path) if p],
    }


def _folder_of(file: Path | None) -> Path:
    """Return the file's folder, or the current one if there is no file or it is a pipe."""
    return file.parent if file and str(file) != STDIN and file.is_file() else Path()


def _run_driver(
    target: ServeTarget, address: str, environment: Mapping[str, str], retry: str
) -> Any:
    """Deploy from a child process, and return the JSON that it prints."""
    try:
        done = subprocess.run(
            [*_PYTHON, "roost.serve._client.manifest"],
            input=json.dumps(_request(target, address)),
            text=True,
            capture_output=True,
            cwd=target.app_dir,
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
    raise ClusterError(f"the applications were not deployed: {cause}. Try `{retry}` again.")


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
