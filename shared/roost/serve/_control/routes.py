"""Derives the proxy's route table from the controller's state. It changes nothing."""

from roost.serve._common.messages import DeploymentId, Route, UnavailableRoute
from roost.serve._control.state import ApplicationState, ControllerState, ReleaseState, ReplicaPhase


def routes_of(state: ControllerState) -> dict[str, Route | UnavailableRoute]:
    """Return the route table, by prefix."""
    serving = [release for app in state.apps.values() if (release := serving_release(app))]
    # If one application has given up a prefix that another has taken, the later release wins.
    return _unavailable_routes(state) | {
        release.route_prefix: Route(DeploymentId(release.name.app, release.ingress))
        for release in sorted(serving, key=lambda release: release.name.serial)
        if release.route_prefix
    }


def serving_release(app: ApplicationState) -> ReleaseState | None:
    """Return the release whose route and ingress are in use.

    Those of a new release take effect once one of its replicas can answer there.
    """
    if (active := app.active) is None or active.complete:
        return active
    ingress = app.deployments.get(active.ingress)
    if ingress and any(map(ingress.is_up_to_date, ingress.in_phase(ReplicaPhase.RUNNING))):
        return active
    return next((each for each in app.releases if each.admitted and not each.failure), active)


def _unavailable_routes(state: ControllerState) -> dict[str, UnavailableRoute]:
    """Return an entry for the prefix of each application's latest release."""
    latest = [app.releases[-1] for app in state.apps.values() if app.releases]
    # Failed releases sort first, so one that is starting wins a prefix that both ask for.
    return {
        release.route_prefix: UnavailableRoute(release.name.app, _text_of(release))
        for release in sorted(latest, key=lambda release: not release.failure)
        if release.route_prefix
    }


def _text_of(release: ReleaseState) -> str:
    """Return the text of a 503. Anyone may read it, so it omits a failure's paths and traceback."""
    subject = f"The application {release.name.app}"
    if release.failure:
        return f"{subject} has failed to deploy. `roost serve status` says why."
    if release.specs is None and release.reason:
        return f"{subject} is starting: its import waits: {release.reason.reason}."
    return f"{subject} is starting."
