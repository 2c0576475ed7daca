"""A driver's side of deploying: it starts the controller, creates releases and waits for them.

`serve.run` deploys an application that this process has built. A manifest's driver deploys an
import path, which the cluster builds.
"""

import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import roost
from roost._pickled import pickled_as
from roost.actor import ActorHandle
from roost.core.model.escapes import escaped
from roost.core.model.reasons import Outlook
from roost.exceptions import ImpossibleError, RayError
from roost.protocol import Reason
from roost.sdk.client import runtime
from roost.sdk.client.printing import say
from roost.sdk.runtime_env.environments import uploaded
from roost.serve._common import discovery
from roost.serve._common.actor_names import ReleaseName, checked_name
from roost.serve._common.head_placement import system_actor_options
from roost.serve._common.messages import ImportSource
from roost.serve._common.route_prefixes import checked_route_prefix
from roost.serve._deploying.build import BuiltApplication, build
from roost.serve._deploying.deployment import Application
from roost.serve._deploying.release import ServeRelease
from roost.serve.exceptions import RayServeException
from roost.serve.schema import ApplicationStatus, ApplicationStatusOverview

_PRINT_REASONS_AFTER_S = 10.0

# By job and application: what this process last deployed, and the salt that it gave the versions.
_last_deployed: dict[tuple[str, str], tuple[object, str]] = {}


@pickled_as("DeployFailed")
class DeployFailed(RayServeException, RuntimeError):
    """An application could not be deployed.

    Programs written for Ray catch RayServeException for a route that is taken, and RuntimeError for
    a constructor that fails, so this is both.
    """


def get_or_start_controller() -> ActorHandle[Any]:
    if controller := find_controller():
        return controller
    # Only the driver that starts the controller needs its modules.
    from roost.serve._control.controller import ServeController

    options = system_actor_options(discovery.CONTROLLER_NAME) | {"namespace": discovery.NAMESPACE}
    started: ActorHandle[Any] = (
        roost.remote(ServeController).options(get_if_exists=True, **options).remote()
    )
    return started


def find_controller() -> ActorHandle[Any] | None:
    return discovery.find_actor(discovery.CONTROLLER_NAME)


def deploy(name: str, route_prefix: str | None, application: Application) -> tuple[int, str]:
    """Build an application here, and release it. Return the release's serial and ingress's name."""
    built = build(application, name)
    return _create_release(name, route_prefix, _salted(name, route_prefix, built)), built.ingress


def deploy_import(name: str, route_prefix: str | None, source: ImportSource) -> int:
    """Release an application that the cluster is to import, and return the release's serial.

    This does not wait for the import. Invalid options and a failed import show in the status.
    """
    checked_name("an application", name)
    try:
        checked_route_prefix(route_prefix)
        overrides = {key: _with_uploads(each) for key, each in source.overrides.items()}
        source = replace(source, runtime_env=uploaded(source.runtime_env), overrides=overrides)
    except (TypeError, ValueError, NotImplementedError) as error:
        return record_failed_import(name, str(error))
    return _create_release(name, route_prefix, source)


def record_failed_import(name: str, cause: str) -> int:
    """Create a release that has already failed for `cause`. An earlier one goes on serving."""
    return _create_release(
        checked_name("an application", name), None, ImportSource(""), failure=cause
    )


def imported_applications() -> list[str]:
    """Return the names of the applications whose latest release came from an import path."""
    controller = find_controller()
    return list(roost.get(controller.imported_applications.remote())) if controller else []


def wait_until_running(name: str, serial: int) -> None:
    """Block until the release runs, and say on stderr why its replicas are not up.

    Raises DeployFailed if it fails or is replaced, and ImpossibleError if it can never run and the
    job has asked for that error.
    """
    controller, began_s = get_or_start_controller(), time.monotonic()
    printed: set[tuple[str, str]] = set()

    def print_once(key: tuple[str, str], text: str) -> None:
        if key not in printed:
            printed.add(key)
            say(*text.split("\n"))

    while True:
        status: ApplicationStatusOverview | None
        if (status := roost.get(controller.progress.remote(ReleaseName(name, serial)))) is None:
            raise DeployFailed(f"the application {name} was replaced or deleted before it ran")
        if status.status is ApplicationStatus.DEPLOY_FAILED:
            cause = escaped(status.message, keep="\n\t")
            raise DeployFailed(f"Deploying application {name} failed: {cause}")
        if status.status is not ApplicationStatus.DEPLOYING:
            return
        is_slow = time.monotonic() - began_s > _PRINT_REASONS_AFTER_S
        for subject, reason in _reasons_in(name, status):
            if reason.outlook == Outlook.NEVER and runtime.session().job.options.fail_impossible:
                raise ImpossibleError(reason.reason, f"{subject}: {reason.detail}", reason.fix)
            if is_slow or reason.outlook in (Outlook.NEVER, Outlook.STUCK):
                print_once((subject, reason.reason), f"{subject} waits. {reason}")
        # Some waits have only a message and no reason from the cluster, such as a reconfigure.
        for key, each in status.deployments.items():
            if is_slow and each.message and not each.waiting:
                print_once((key, each.message), f"{name}/{key} is not ready: {each.message}")


def _reasons_in(name: str, status: ApplicationStatusOverview) -> list[tuple[str, Reason]]:
    """Return each reason in an application's status, with words for what it is that waits."""
    subjects = {
        key: f"a replica of {name}/{deployment_name}"
        for deployment_name, deployment in status.deployments.items()
        for key in deployment.waiting
    }
    return [
        (subjects.get(key, f"the import of {name}"), reason)
        for key, reason in status.waiting.items()
    ]


def _salted(name: str, route_prefix: str | None, built: BuiltApplication) -> BuiltApplication:
    """Return the application with versions that replace all replicas, in the two cases that must.

    A job's first run does, since its modules may have changed on disk. So does a run that changes
    nothing at all, which can only be meant as a restart. Any other run keeps the last salt, so only
    the deployments that have changed are replaced.
    """
    key, content = (roost.get_runtime_context().get_job_id(), name), (route_prefix, built.specs)
    last, salt = _last_deployed.get(key, (content, ""))
    if last == content:
        salt = uuid.uuid4().hex
    _last_deployed[key] = content, salt
    return built.salted(salt)


def _with_uploads(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a deployment's options with the local folders of its runtime environment uploaded."""
    actor = given.get("ray_actor_options")
    if not isinstance(actor, Mapping) or not actor.get("runtime_env"):
        return given
    return {**given, "ray_actor_options": {**actor, "runtime_env": uploaded(actor["runtime_env"])}}


def _create_release(
    name: str, route_prefix: str | None, source: BuiltApplication | ImportSource, failure: str = ""
) -> int:
    """Start a release's actor, register it with the controller, and return its serial."""
    controller = get_or_start_controller()
    release = ReleaseName(name, roost.get(controller.next_serial.remote()))
    releases = roost.remote(ServeRelease).options(**system_actor_options(str(release)))
    actor = releases.remote(release, route_prefix, source, failure, time.time())
    try:
        roost.get(controller.deploy.remote(release, actor))
    except RayError:
        roost.kill(actor)
        raise
    return release.serial
