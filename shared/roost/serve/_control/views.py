"""Derives statuses and their messages from the controller's state. It changes nothing."""

from collections import Counter

from roost.core.model.escapes import escaped
from roost.core.model.reasons import Outlook, ReasonCode
from roost.protocol import Reason
from roost.serve._control.decide import is_rolled_out
from roost.serve._control.state import (
    ApplicationState,
    ControllerState,
    DeploymentReplica,
    DeploymentState,
    ReplicaPhase,
)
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


def app_status(state: ControllerState, app: ApplicationState) -> ApplicationStatusOverview:
    """Return an application's part of `serve.status()`."""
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
        if last.reason and last.specs is None:
            waiting[IMPORT] = last.reason
            lines.insert(0, f"its import waits: {last.reason}")
    elif any(each.status is DeploymentStatus.UNHEALTHY for each in deployments.values()):
        status = ApplicationStatus.UNHEALTHY
    else:
        status = ApplicationStatus.RUNNING
    return ApplicationStatusOverview(
        status, "\n".join(lines), last.deployed_s, deployments, waiting
    )


def deployment_status(
    state: ControllerState, app: ApplicationState, deployment: DeploymentState
) -> DeploymentStatusOverview:
    states = Counter(_state_of(state, replica).value for replica in deployment.replicas)
    return DeploymentStatusOverview(
        *_status_of(app, deployment),
        dict(states),
        message_of(deployment),
        _waiting_reasons(deployment),
    )


def message_of(deployment: DeploymentState) -> str:
    """Return a deployment's status message, with a line for its fault and each kind of wait."""
    lines, by_code = [], dict[str, list[Reason]]()
    for reason in _waiting_reasons(deployment).values():
        by_code.setdefault(reason.reason, []).append(reason)
    for same in by_code.values():
        subject = "a replica waits" if len(same) == 1 else f"{len(same)} replicas wait"
        lines.append(f"{subject}: {same[0]}")
    running = deployment.in_phase(ReplicaPhase.RUNNING)
    if deployment.spec and any(replica.pending_config for replica in running):
        lines.append(
            f"a replica waits up to {deployment.spec.settings.pause_timeout_s:g} s for its "
            "requests to end, or has not yet returned from reconfigure"
        )
    if any(replica.pause_timed_out for replica in running):
        lines.append("a replica is being replaced, as its requests still use the old user_config")
    if deployment.in_phase(ReplicaPhase.FINISHING):
        lines.append("a replica with an old user_config stays until its requests have ended")
    if not deployment.is_crash_looping:
        if deployment.current_fault:
            lines.insert(0, str(deployment.current_fault))
    elif ReasonCode.CRASH_LOOP not in by_code:
        # No replica is missing at the moment, so no waiting reason has named the crash loop.
        lines.insert(0, str(_crash_loop_reason(deployment)))
    return "\n".join(lines)


def summary_of(deployment: DeploymentState) -> str:
    """Return one line on why no replica runs, or "".

    HTTP clients read it, so it has no traceback and says nothing about the cluster.
    """
    if fault := deployment.current_fault:
        return str(fault._replace(text=escaped(fault.text.splitlines()[-1])))
    codes = dict.fromkeys(reason.reason for reason in _waiting_reasons(deployment).values())
    return f"its replicas wait: {', '.join(codes)}" if codes else ""


def is_infeasible(deployment: DeploymentState) -> bool:
    """True if a replica waits for something that the cluster can never provide."""
    return any(reason.outlook == Outlook.NEVER for reason in _waiting_reasons(deployment).values())


def _status_of(
    app: ApplicationState, deployment: DeploymentState
) -> tuple[DeploymentStatus, Trigger]:
    """Return a deployment's status as Ray Serve names it, with what led to it."""
    release, running = app.active, len(deployment.in_phase(ReplicaPhase.RUNNING))
    if not app.releases or (release and deployment.id.name not in (release.specs or ())):
        return DeploymentStatus.UPDATING, Trigger.DELETING
    if deployment.failed:
        return DeploymentStatus.DEPLOY_FAILED, Trigger.REPLICA_STARTUP_FAILED
    if not (release and (release.complete or is_rolled_out(deployment))):
        return DeploymentStatus.UPDATING, Trigger.CONFIG_UPDATE_STARTED
    autoscales = deployment.spec and deployment.spec.settings.autoscaling_config
    if running < deployment.target_replicas:
        if autoscales and not deployment.current_fault:
            return DeploymentStatus.UPSCALING, Trigger.AUTOSCALING
        return DeploymentStatus.UNHEALTHY, Trigger.HEALTH_CHECK_FAILED
    if autoscales and deployment.in_phase(ReplicaPhase.STOPPING):
        return DeploymentStatus.DOWNSCALING, Trigger.AUTOSCALING
    return DeploymentStatus.HEALTHY, Trigger.CONFIG_UPDATE_COMPLETED


def _state_of(state: ControllerState, replica: DeploymentReplica) -> ReplicaState:
    if replica.phase is not ReplicaPhase.RUNNING:
        return (
            ReplicaState.STARTING
            if replica.phase is ReplicaPhase.STARTING
            else ReplicaState.STOPPING
        )
    if state.is_on_draining_node(replica):
        return ReplicaState.PENDING_MIGRATION
    return ReplicaState.UPDATING if replica.pending_config else ReplicaState.RUNNING


def _waiting_reasons(deployment: DeploymentState) -> dict[str, Reason]:
    """Return the reasons of starting replicas by id, and of the next start in a crash loop."""
    starting = deployment.in_phase(ReplicaPhase.STARTING)
    waiting = {replica.name.id: replica.reason for replica in starting if replica.reason}
    if (
        deployment.is_crash_looping
        and len(deployment.in_phase(ReplicaPhase.RUNNING)) < deployment.target_replicas
    ):
        waiting[_NEXT_REPLICA.format(deployment.id.name)] = _crash_loop_reason(deployment)
    return waiting


def _crash_loop_reason(deployment: DeploymentState) -> Reason:
    return Reason(
        ReasonCode.CRASH_LOOP.value,
        Outlook.STUCK.value,
        f"its replicas have failed {deployment.fault_streak} times in a row, so a start waits "
        f"{deployment.backoff_s:g} s. The last time, {deployment.last_fault}",
        "Remove that cause, and deploy the application again.",
    )
