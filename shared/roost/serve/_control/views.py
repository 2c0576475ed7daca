"""What others see of the controller's state: statuses, routes and the reasons in them."""

from collections import Counter

from roost.core.model.escapes import escaped
from roost.core.model.reasons import Outlook, ReasonCode
from roost.protocol import Reason
from roost.serve._control.decide import is_rolled_out
from roost.serve._control.notices import notices_of
from roost.serve._control.state import App, Deployment, Phase, Release, Replica, State
from roost.serve._records import DeploymentId, Notice, Route
from roost.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
    ReplicaState,
)
from roost.serve.schema import DeploymentStatusTrigger as Trigger

# The keys in `waiting` that are not the id of a replica.
IMPORT = "import"
_NEXT_REPLICA = "next-{}"


def routes_of(state: State) -> dict[str, Route | Notice]:
    serving = [release for app in state.apps.values() if (release := serving_release(app))]
    # If one application has given up a prefix that another now has, the later one wins.
    return notices_of(state) | {
        release.route_prefix: Route(DeploymentId(release.name.app, release.ingress))
        for release in sorted(serving, key=lambda release: release.name.serial)
        if release.route_prefix
    }


def serving_release(app: App) -> Release | None:
    """A new route or ingress takes effect once a replica can answer there."""
    if (active := app.active) is None or active.complete:
        return active
    ingress = app.deployments.get(active.ingress)
    if ingress and any(map(ingress.is_current, ingress.in_phase(Phase.RUNNING))):
        return active
    return next((each for each in app.releases if each.admitted and not each.failure), active)


def app_status(state: State, app: App) -> ApplicationStatusOverview:
    deployments = {
        name: deployment_status(state, app, deployment)
        for name, deployment in app.deployments.items()
    }
    waiting = {key: reason for each in deployments.values() for key, reason in each.waiting.items()}
    lines = [f"{name}: {each.message}" for name, each in deployments.items() if each.message]
    if not app.releases:
        return ApplicationStatusOverview(ApplicationStatus.DELETING, "", 0.0, deployments)
    last = app.releases[-1]
    if last.failure:
        status, lines = ApplicationStatus.DEPLOY_FAILED, [last.failure]
    elif not last.complete:
        status = ApplicationStatus.DEPLOYING
        if last.reason and last.plans is None:
            waiting[IMPORT] = last.reason
            lines.insert(0, f"its import waits: {last.reason}")
    elif any(each.status is DeploymentStatus.UNHEALTHY for each in deployments.values()):
        status = ApplicationStatus.UNHEALTHY
    else:
        status = ApplicationStatus.RUNNING
    return ApplicationStatusOverview(
        status, "\n".join(lines), last.deployed_s, deployments, waiting
    )


def deployment_status(state: State, app: App, deployment: Deployment) -> DeploymentStatusOverview:
    states = Counter(_state_of(state, replica).value for replica in deployment.replicas)
    return DeploymentStatusOverview(
        *_status_of(app, deployment),
        dict(states),
        message_of(deployment),
        _waiting(deployment),
    )


def message_of(deployment: Deployment) -> str:
    lines, by_code = [], dict[str, list[Reason]]()
    for reason in _waiting(deployment).values():
        by_code.setdefault(reason.reason, []).append(reason)
    for same in by_code.values():
        subject = "a replica waits" if len(same) == 1 else f"{len(same)} replicas wait"
        lines.append(f"{subject}: {same[0]}")
    running = deployment.in_phase(Phase.RUNNING)
    if deployment.plan and any(replica.tuning_to for replica in running):
        lines.append(
            f"a replica waits up to {deployment.plan.settings.longest_pause_s:g} s for its "
            "requests to end, or has not yet returned from reconfigure"
        )
    if any(replica.keeps_config for replica in running):
        lines.append("a replica is being replaced, as its requests still use the old user_config")
    if deployment.in_phase(Phase.FINISHING):
        lines.append("a replica with an old user_config stays until its requests have ended")
    if not deployment.is_crash_looping:
        lines.insert(0, deployment.trouble)
    elif ReasonCode.CRASH_LOOP not in by_code:
        # Its replicas are up for now.
        lines.insert(0, str(_crash_loop(deployment)))
    return "\n".join(filter(None, lines))


def summary_of(deployment: Deployment) -> str:
    """One line for callers, who may be strangers: no traceback, and nothing about the cluster."""
    if deployment.trouble:
        subject, _, cause = deployment.trouble.partition(": ")
        return f"{subject}: {escaped(cause.splitlines()[-1])}"
    codes = dict.fromkeys(reason.reason for reason in _waiting(deployment).values())
    return f"its replicas wait: {', '.join(codes)}" if codes else ""


def is_hopeless(deployment: Deployment) -> bool:
    return any(reason.outlook == Outlook.NEVER for reason in _waiting(deployment).values())


def _status_of(app: App, deployment: Deployment) -> tuple[DeploymentStatus, Trigger]:
    release, running = app.active, len(deployment.in_phase(Phase.RUNNING))
    if not app.releases or (release and deployment.id.name not in (release.plans or ())):
        return DeploymentStatus.UPDATING, Trigger.DELETING
    if deployment.failed:
        return DeploymentStatus.DEPLOY_FAILED, Trigger.REPLICA_STARTUP_FAILED
    if not (release and (release.complete or is_rolled_out(deployment))):
        return DeploymentStatus.UPDATING, Trigger.CONFIG_UPDATE_STARTED
    autoscales = deployment.plan and deployment.plan.settings.autoscaling_config
    if running < deployment.wanted:
        if autoscales and not deployment.trouble:
            return DeploymentStatus.UPSCALING, Trigger.AUTOSCALING
        return DeploymentStatus.UNHEALTHY, Trigger.HEALTH_CHECK_FAILED
    if autoscales and deployment.in_phase(Phase.STOPPING):
        return DeploymentStatus.DOWNSCALING, Trigger.AUTOSCALING
    return DeploymentStatus.HEALTHY, Trigger.CONFIG_UPDATE_COMPLETED


def _state_of(state: State, replica: Replica) -> ReplicaState:
    if replica.phase is not Phase.RUNNING:
        return ReplicaState.STARTING if replica.phase is Phase.STARTING else ReplicaState.STOPPING
    if state.is_leaving(replica):
        return ReplicaState.PENDING_MIGRATION
    return ReplicaState.UPDATING if replica.tuning_to else ReplicaState.RUNNING


def _waiting(deployment: Deployment) -> dict[str, Reason]:
    starting = deployment.in_phase(Phase.STARTING)
    waiting = {replica.name.id: replica.reason for replica in starting if replica.reason}
    if deployment.is_crash_looping and len(deployment.in_phase(Phase.RUNNING)) < deployment.wanted:
        waiting[_NEXT_REPLICA.format(deployment.id.name)] = _crash_loop(deployment)
    return waiting


def _crash_loop(deployment: Deployment) -> Reason:
    return Reason(
        ReasonCode.CRASH_LOOP.value,
        Outlook.STUCK.value,
        f"its replicas have failed {deployment.setbacks} times in a row, so a start waits "
        f"{deployment.pause_s:g} s. The last time, {deployment.last_fault}",
        "Remove that cause, and deploy the application again.",
    )
