"""Internal. A driver's side of deploying: it makes releases, and waits for their outcome."""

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
from roost.serve import _link
from roost.serve._build import Built, build
from roost.serve._deployment import Application
from roost.serve._head import lasting_actor
from roost.serve._http.options import checked_route_prefix
from roost.serve._names import ReleaseName, checked_name
from roost.serve._records import Import
from roost.serve._release import ServeRelease
from roost.serve.exceptions import RayServeException
from roost.serve.schema import ApplicationStatus, ApplicationStatusOverview

_TELL_AFTER_S = 10.0

# By job and application: what this process last deployed, and the salt of its versions.
_deployed: dict[tuple[str, str], tuple[object, str]] = {}


@pickled_as("DeployFailed")
class DeployFailed(RayServeException, RuntimeError):
    """Programs written for Ray catch the one for a route, and the other for a constructor."""


def start() -> ActorHandle[Any]:
    """The controller, which is started if there is none."""
    if found := controller():
        return found
    from roost.serve._control.controller import ServeController

    chosen = lasting_actor(_link.CONTROLLER_NAME) | {"namespace": _link.NAMESPACE}
    started: ActorHandle[Any] = (
        roost.remote(ServeController).options(get_if_exists=True, **chosen).remote()
    )
    return started


def controller() -> ActorHandle[Any] | None:
    return _link.find(_link.CONTROLLER_NAME)


def deploy(name: str, route_prefix: str | None, application: Application) -> tuple[int, str]:
    """The release's serial, and the name of its ingress."""
    built = build(application, name)
    return _release(name, route_prefix, _salted(name, route_prefix, built)), built.ingress


def deploy_import(name: str, route_prefix: str | None, source: Import) -> int:
    """Returns the release's serial before it has been imported. Its faults show in the status."""
    checked_name("an application", name)
    try:
        checked_route_prefix(route_prefix)
        overrides = {key: _with_uploads(each) for key, each in source.overrides.items()}
        source = replace(source, runtime_env=uploaded(source.runtime_env), overrides=overrides)
    except (TypeError, ValueError, NotImplementedError) as error:
        return refuse_import(name, str(error))
    return _release(name, route_prefix, source)


def refuse_import(name: str, cause: str) -> int:
    """Marks the application as failed. A version that runs goes on serving."""
    return _release(checked_name("an application", name), None, Import(""), failure=cause)


def imported_applications() -> list[str]:
    found = controller()
    return list(roost.get(found.imported_applications.remote())) if found else []


def wait(name: str, serial: int) -> None:
    """Until the release runs. Meanwhile it says on stderr why replicas are not up."""
    found, began_s, told = start(), time.monotonic(), set[tuple[str, str]]()
    while True:
        status: ApplicationStatusOverview | None
        if (status := roost.get(found.progress.remote(ReleaseName(name, serial)))) is None:
            raise DeployFailed(f"the application {name} was replaced or deleted before it ran")
        if status.status is ApplicationStatus.DEPLOY_FAILED:
            cause = escaped(status.message, keep="\n\t")
            raise DeployFailed(f"Deploying application {name} failed: {cause}")
        if status.status is not ApplicationStatus.DEPLOYING:
            return
        for subject, reason in _reasons_in(name, status):
            if reason.outlook == Outlook.NEVER and runtime.session().job.options.fail_impossible:
                raise ImpossibleError(reason.reason, f"{subject}: {reason.detail}", reason.fix)
            urgent = reason.outlook in (Outlook.NEVER, Outlook.STUCK)
            due = urgent or time.monotonic() - began_s > _TELL_AFTER_S
            if due and (subject, reason.reason) not in told:
                told.add((subject, reason.reason))
                say(*f"{subject} waits. {reason}".split("\n"))
        # Waits that the cluster has no reason for, such as that for a reconfigure.
        for key, each in status.deployments.items():
            due = each.message and not each.waiting and time.monotonic() - began_s > _TELL_AFTER_S
            if due and (key, each.message) not in told:
                told.add((key, each.message))
                say(*f"{name}/{key} is not ready: {each.message}".split("\n"))


def _reasons_in(name: str, status: ApplicationStatusOverview) -> list[tuple[str, Reason]]:
    owners = {key: each for each, found in status.deployments.items() for key in found.waiting}
    return [
        (f"a replica of {name}/{owners[key]}" if key in owners else f"the import of {name}", reason)
        for key, reason in status.waiting.items()
    ]


def _salted(name: str, route_prefix: str | None, built: Built) -> Built:
    """Code from another job counts as new, since its modules may have changed on disk.

    So does a run that changes nothing at all, which can only be meant to restart the replicas.
    """
    key, content = (roost.get_runtime_context().get_job_id(), name), (route_prefix, built.plans)
    last, salt = _deployed.get(key, (content, ""))
    if last == content:
        salt = uuid.uuid4().hex
    _deployed[key] = content, salt
    return built.salted(salt)


def _with_uploads(given: Mapping[str, Any]) -> Mapping[str, Any]:
    actor = given.get("ray_actor_options")
    if not isinstance(actor, Mapping) or not actor.get("runtime_env"):
        return given
    return {**given, "ray_actor_options": {**actor, "runtime_env": uploaded(actor["runtime_env"])}}


def _release(name: str, route_prefix: str | None, source: Built | Import, failure: str = "") -> int:
    found = start()
    release = ReleaseName(name, roost.get(found.next_serial.remote()))
    releases = roost.remote(ServeRelease).options(**lasting_actor(str(release)))
    actor = releases.remote(release, route_prefix, source, failure, time.time())
    try:
        roost.get(found.deploy.remote(release, actor))
    except RayError:
        roost.kill(actor)
        raise
    return release.serial
