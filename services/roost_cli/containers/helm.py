"""The steps that the Helm chart runs around the services.

`check` refuses a bad release before Helm changes anything, `apply` gives the running cluster its
new file, and `wait-for-redis` delays a service until Redis answers. `prepare-head` does that for a
head on the user's own image, and gives it the script that fetches its kit.
"""

import argparse
import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.escapes import escaped
from roost.core.model.providers import KUBERNETES_PROVIDER
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.leadership import leader_address
from roost.system.concurrency import backoff_delays
from roost.system.errors import ClusterError, Unavailable
from roost.system.service import run_service
from roost_cli.inputs.source import ClusterSource

if TYPE_CHECKING:
    from roost_cli.inputs.cluster_file import LoadedFile

# This is less than the five minutes that Helm waits, so that the log has the cause when Helm
# gives up.
_RETRY_TIMEOUT_S = 240.0

T = TypeVar("T")


async def check(
    source: ClusterSource, installed: ClusterSource, namespace: str, tls: bool, network_policy: bool
) -> None:
    """Raise if the file cannot run in this release, or cannot replace the installed one.

    `tls` and `network_policy` say whether the release has them. This needs no cluster, so an
    upgrade can mend a broken one.
    """
    from roost.config.kuberay.protection import require_protection
    from roost.core.decide.calls import changed_spec
    from roost_cli.inputs import cluster_file

    if find_spec("kubernetes_asyncio") is None:
        raise InvalidInput(
            "this image cannot launch pods: build it with --build-arg ROOST_EXTRAS=kubernetes"
        )
    spec = _spec(source)
    if spec.provider != KUBERNETES_PROVIDER:
        raise InvalidInput(
            f"the cluster file is for provider {spec.provider}: give the chart a KubeRay manifest"
        )
    if (named := spec.provider_settings.get("namespace")) and named != namespace:
        raise InvalidInput(
            f"the manifest is for the namespace {named}, and the release is in {namespace}: "
            f"remove metadata.namespace, or install with --namespace {named}"
        )
    require_protection(spec, tls=tls, network_policy=network_policy)
    try:
        running = cluster_file.load(installed).cluster().spec
    except InvalidInput:
        # There is no such file at the first install.
        return
    if running.name != spec.name:
        # The autoscaler would lose the right to delete the PodGroup that has the old name.
        raise InvalidInput(
            f"the cluster's name cannot change from {running.name} to {spec.name}: "
            "keep it, or use `helm uninstall` and `helm install`"
        )
    try:
        changed_spec(running, spec)
    except Refused as refusal:
        raise InvalidInput(f"{refusal}. Under Helm, those are `uninstall` and `install`.") from None


async def apply(source: ClusterSource) -> None:
    """Apply the file, and deploy its applications or submit its entrypoint.

    The file goes straight to the leading GCS, since a head that waits for its gang cannot relay it.
    """
    from roost_cli.control import entrypoints
    from roost_cli.control.client import ControlClient
    from roost_cli.inputs import cluster_file
    from roost_cli.pages.drains import drain_lines

    loaded, token = cluster_file.load_to_run(source), StateDir.current().require(TOKEN)
    spec = loaded.cluster().spec

    def change(client: ControlClient) -> list[str]:
        before = client.status()
        client.apply(spec.to_proto())
        lines = list(drain_lines(before, client.status()))
        submitted = entrypoints.submit(loaded, source.file, client)
        return [*lines, submitted.line()] if submitted else lines

    async def attempt(store: ClusterStore) -> list[str]:
        with contextlib.closing(ControlClient(await leader_address(store), token)) as client:
            return await asyncio.to_thread(change, client)

    print("Applied the cluster file.", *map(escaped, await _with_retries(attempt)), sep="\n")
    if loaded.cluster().serve:
        await _with_retries(lambda _: asyncio.to_thread(_deploy, loaded, source))


def _deploy(loaded: "LoadedFile", source: ClusterSource) -> None:
    from roost_cli.control import applications
    from roost_cli.control.client import ControlClient

    with contextlib.closing(ControlClient.find()) as client:
        try:
            client.status()
        except ClusterError as error:
            raise Unavailable(f"the applications need the head: {error}") from None
        if deployed := applications.deploy(loaded, source.file, client, os.environ):
            print(*map(escaped, deployed.lines()), sep="\n")


async def wait_for_redis() -> None:
    """Return once Redis answers.

    A service that started first would fail, and Kubernetes would then delay it for longer.
    """
    await _with_retries(lambda store: store.redis.command("PING"))


async def prepare_head() -> None:
    from roost.kit.bootstrap import CONTAINER_FOLDER
    from roost.kit.script import SCRIPT, roost_command

    for name, text in (("bootstrap", SCRIPT), ("roost", roost_command())):
        (path := Path(CONTAINER_FOLDER, name)).write_text(text)
        path.chmod(0o755)
    await wait_for_redis()


def _spec(source: ClusterSource) -> ClusterSpec:
    from roost_cli.inputs import cluster_file

    return cluster_file.load_to_run(source).cluster().spec


async def _with_retries(attempt: Callable[[ClusterStore], Awaitable[T]]) -> T:
    """Run `attempt` with a new connection to Redis, again and again while it is unavailable."""
    loop, retry, said = asyncio.get_running_loop(), backoff_delays(), ""
    deadline_s = loop.time() + _RETRY_TIMEOUT_S
    while True:
        try:
            store = await ClusterStore.of_state_dir(StateDir.current())
            try:
                return await attempt(store)
            finally:
                await store.close()
        except Unavailable as error:
            if loop.time() >= deadline_s:
                raise
            if str(error) != said:
                said = str(error)
                print(f"waiting: {escaped(said)}", flush=True)
        await asyncio.sleep(next(retry))


def _source(folder: Path) -> ClusterSource:
    """Return the files of a mounted ConfigMap. The chart writes only those that are set."""
    prices, pick, queues = folder / "prices.yaml", folder / "pick", folder / "queues.yaml"
    return ClusterSource(
        folder / "cluster.yaml",
        prices if prices.exists() else None,
        pick.read_text() if pick.exists() else None,
        queues if queues.exists() else None,
    )


async def _fail_if_cancelled(step: Awaitable[None]) -> None:
    """Run the step, and make SIGTERM an error.

    A service exits 0 on SIGTERM, and Kubernetes would take that for a step that was done.
    """
    try:
        await step
    except asyncio.CancelledError:
        raise ClusterError("stopped before it was done") from None


def main() -> None:
    """Run the step of the Helm release that the command line names."""
    parser = argparse.ArgumentParser(
        prog="python -m roost_cli.containers.helm", description=__doc__
    )
    steps = parser.add_subparsers(required=True)
    step = steps.add_parser("check")
    for name in ("folder", "installed_folder"):
        step.add_argument(name, type=Path)
    step.add_argument("namespace")
    for flag in ("--tls", "--network-policy"):
        step.add_argument(flag, action="store_true")
    step.set_defaults(
        run=lambda o: check(
            _source(o.folder), _source(o.installed_folder), o.namespace, o.tls, o.network_policy
        )
    )
    step = steps.add_parser("apply")
    step.add_argument("folder", type=Path)
    step.set_defaults(run=lambda o: apply(_source(o.folder)))
    steps.add_parser("wait-for-redis").set_defaults(run=lambda _: wait_for_redis())
    steps.add_parser("prepare-head").set_defaults(run=lambda _: prepare_head())
    options = parser.parse_args()
    run_service("release", lambda: _fail_if_cancelled(options.run(options)))


if __name__ == "__main__":
    main()
