"""What the proxy says at the route of an application that cannot answer there yet."""

from roost.serve._control.state import Release, State
from roost.serve._records import Notice


def notices_of(state: State) -> dict[str, Notice]:
    """By the prefix that each application's last release asks for."""
    wanted = [app.releases[-1] for app in state.apps.values() if app.releases]
    # One that has failed, as for asking second, gives way to one that is starting.
    return {
        release.route_prefix: Notice(release.name.app, _text_of(release))
        for release in sorted(wanted, key=lambda release: not release.failure)
        if release.route_prefix
    }


def _text_of(release: Release) -> str:
    """For callers, who may be strangers: an import's failure may hold paths and a traceback."""
    subject = f"The application {release.name.app}"
    if release.failure:
        return f"{subject} has failed to deploy. `roost serve status` says why."
    if release.plans is None and release.reason:
        return f"{subject} is starting: its import waits: {release.reason.reason}."
    return f"{subject} is starting."
