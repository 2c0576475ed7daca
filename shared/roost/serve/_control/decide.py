"""The controller's reconcile step: it compares each application with its release, and acts.

It changes the state and returns actions for the controller to perform. It does no I/O, and takes
the time and new ids as inputs, so tests run it without a cluster.
"""

from collections.abc import Callable
from typing import NamedTuple

from roost.serve._common.actor_names import ReplicaName
from roost.serve._common.messages import LiveConfig
from roost.serve._control import autoscaling
from roost.serve._control.state import (
    ApplicationState,
    ControllerState,
    DeploymentFault,
    DeploymentReplica,
    DeploymentState,
    ReleaseState,
    ReplicaFaultKind,
    ReplicaPhase,
    RoomQuestion,
)
from roost.serve._control.stopping import (
    lacks_resources,
    nodes_to_vacate,
    stoppable_for,
    stopping_order,
)

# A deployment counts as unable to start after this many failed starts in a row for each replica.
_STARTS_PER_REPLICA = 3
# A replica that has run for this long shows that its deployment is not crashing over and over.
_STABLE_AFTER_S = 30.0
# The time for the cluster to give a stopped replica's resources to a waiting one, and for that
# one's reason to show it.
_REASON_LAG_S = 1.0
# How long the answer to a question on making room holds, and so how often one is asked.
_ANSWER_HOLDS_S = 2.0


class StartReplica(NamedTuple):
    """Have the release create the replica's actor."""

    replica: DeploymentReplica
    release: ReleaseState


class ReconfigureReplica(NamedTuple):
    """Send a running replica another live config."""

    replica: DeploymentReplica
    live_config: LiveConfig


class FinishRequests(NamedTuple):
    """Let a replica end its requests, however long they take."""

    replica: DeploymentReplica


class StopReplica(NamedTuple):
    """Drain a replica within its graceful timeout, and remove its actor and its group."""

    replica: DeploymentReplica


class AskForRoom(NamedTuple):
    """Put a question to the cluster, and write its answer into it."""

    question: RoomQuestion


class RecordOutcome(NamedTuple):
    """Tell a release's actor how it has turned out."""

    release: ReleaseState


class RetireRelease(NamedTuple):
    """Kill the actor of a release that will not be used again."""

    release: ReleaseState


Action = (
    StartReplica
    | ReconfigureReplica
    | FinishRequests
    | StopReplica
    | AskForRoom
    | RecordOutcome
    | RetireRelease
)


def decide(state: ControllerState, now_s: float, new_id: Callable[[], str]) -> list[Action]:
    """Advance every application by one step, and return the actions to perform.

    The state that it leaves already shows those actions as begun.
    """
    step = _ReconcileStep(state, now_s, new_id)
    for app in list(state.apps.values()):
        step.advance(app)
    return step.actions


def is_rolled_out(deployment: DeploymentState) -> bool:
    """True if the deployment's replicas match its spec, and no other is still stopping.

    Replicas that only autoscaling has added need not be up.
    """
    if (spec := deployment.spec) is None:
        return False
    needed = deployment.target_replicas
    if config := spec.settings.autoscaling_config:
        needed = min(needed, max(autoscaling.initial_count(config), 1))
    running = deployment.in_phase(ReplicaPhase.RUNNING)
    return (
        len(running) >= needed
        and all(map(deployment.is_up_to_date, deployment.in_rollout()))
        and all(replica.live_config == spec.live_config for replica in running)
        and not deployment.in_phase(ReplicaPhase.STOPPING)
    )


class _ReconcileStep:
    """One pass over the applications at one time, with the actions that it has decided on."""

    def __init__(self, state: ControllerState, now_s: float, new_id: Callable[[], str]) -> None:
        self._state = state
        self._now_s = now_s
        self._new_id = new_id
        self.actions: list[Action] = []

    def advance(self, app: ApplicationState) -> None:
        """Move one application towards its active release, or towards deletion if it has none."""
        self._admit(app)
        for deployment in app.deployments.values():
            self._apply_observations(app, deployment)
        if (release := app.active) and release.specs is not None:
            for name in release.specs:
                self._set_target(app.deployment(name), release)
            for name in release.specs:
                self._reconcile(app, app.deployments[name], release)
            self._finish_rollout(app, release)
        elif not app.releases:
            self._remove(app, list(app.deployments))
        self._retire_old_releases(app)
        if not app.releases and not app.deployments:
            del self._state.apps[app.name]

    def _admit(self, app: ApplicationState) -> None:
        """Admit each release that has been built, but fail the latest if its route is taken."""
        for release in app.releases:
            if release.specs is None or release.admitted or release.failure:
                continue
            if release is app.releases[-1] and (rival := self._app_using_route(release)):
                release.failure = (
                    f"its route_prefix {release.route_prefix} is being used by the application "
                    f"{rival.name}; give it another, or delete that one"
                )
            else:
                release.admitted = True

    def _app_using_route(self, release: ReleaseState) -> ApplicationState | None:
        """Return another application that has the release's prefix, or asked for it earlier."""
        for app in self._state.apps.values():
            not_failed = [each for each in app.releases if not each.failure]
            claim = not_failed[-1] if not_failed else app.active
            if app.name == release.name.app or claim is None:
                continue
            first = claim.admitted or claim.name.serial < release.name.serial
            if first and release.route_prefix and claim.route_prefix == release.route_prefix:
                return app
        return None

    def _apply_observations(self, app: ApplicationState, deployment: DeploymentState) -> None:
        """Act on what the wrappers have seen: replicas that came up, failed or ended."""
        fault_streak = deployment.fault_streak
        for replica in list(deployment.replicas):
            if replica.ended:
                deployment.replicas.remove(replica)
                deployment.last_end_s = self._now_s
            elif replica.phase is ReplicaPhase.STOPPING:
                continue
            elif replica.finished:
                self._stop(replica)
            elif replica.fault:
                self._on_fault(app, deployment, replica)
                # Replicas that die together, as with their node, count once.
                deployment.fault_streak = fault_streak + 1
            elif replica.reconfigure_error:
                self._on_reconfigure_error(app, deployment, replica)
            elif replica.phase is ReplicaPhase.STARTING and replica.live_config:
                replica.phase, replica.running_since_s = ReplicaPhase.RUNNING, self._now_s
                deployment.vacated_node = False
                if deployment.is_up_to_date(replica):
                    deployment.failed_starts, deployment.cannot_start = 0, False
        if deployment.fault_streak > max(fault_streak, 1):
            deployment.next_start_s = self._now_s + deployment.backoff_s

    def _on_fault(
        self, app: ApplicationState, deployment: DeploymentState, replica: DeploymentReplica
    ) -> None:
        """Stop a faulty replica, and fail the deployment if too many starts have failed."""
        never_ran = replica.phase is ReplicaPhase.STARTING
        fault, spec = replica.fault, deployment.spec
        self._stop(replica)
        if not (fault and spec and deployment.is_up_to_date(replica)):
            return
        kind = ReplicaFaultKind.START if never_ran else ReplicaFaultKind.RUN
        deployment.current_fault = deployment.last_fault = DeploymentFault(kind, fault.text)
        if not never_ran:
            return
        deployment.failed_starts += 1
        tries = _STARTS_PER_REPLICA * deployment.target_replicas
        tries = min(tries, spec.settings.max_constructor_retry_count)
        if fault.final or deployment.failed_starts >= tries:
            deployment.cannot_start = True
            self._fail(app, deployment)

    def _on_reconfigure_error(
        self, app: ApplicationState, deployment: DeploymentState, replica: DeploymentReplica
    ) -> None:
        """Fail the deployment whose `reconfigure` raised, unless that config is outdated."""
        error, live_config = replica.reconfigure_error, replica.pending_config
        replica.reconfigure_error, replica.pending_config = "", None
        if deployment.spec is None or live_config != deployment.spec.live_config:
            return
        deployment.current_fault = DeploymentFault(ReplicaFaultKind.RECONFIGURE, error)
        self._fail(app, deployment)
        # With no older release to go back to, the replica stops. Otherwise a later step sends it
        # that release's config.
        if app.active and app.active.name.serial == deployment.serial:
            self._stop(replica)

    def _fail(self, app: ApplicationState, deployment: DeploymentState) -> None:
        """Fail the deployment and its release, if that release is still rolling out.

        A deployment of a complete release never fails: it keeps trying.
        """
        release = app.releases[-1] if app.releases else None
        if release and release.name.serial == deployment.serial and not release.complete:
            deployment.failed = True
            release.failure = release.failure or f"{deployment.id.name}: {deployment.current_fault}"

    def _set_target(self, deployment: DeploymentState, release: ReleaseState) -> None:
        """Give the deployment the release's spec, and set its target number of replicas."""
        spec = (release.specs or {})[deployment.id.name]
        config = spec.settings.autoscaling_config
        if deployment.serial != release.name.serial:
            deployment.spec, deployment.serial = spec, release.name.serial
            deployment.current_fault = deployment.last_fault = None
            deployment.failed = deployment.cannot_start = False
            deployment.vacated_node = deployment.freed_for_callee = False
            deployment.failed_starts = deployment.fault_streak = 0
            deployment.next_start_s = 0.0
            deployment.may_have_groups |= bool(spec.settings.placement_group_bundles)
            if config:
                count = deployment.target_replicas or len(deployment.live_replicas())
                deployment.target_replicas = autoscaling.clamped(
                    config, count or autoscaling.initial_count(config)
                )
        if config:
            deployment.target_replicas = autoscaling.next_target_replicas(
                deployment, config, self._now_s
            )
        else:
            deployment.target_replicas = spec.settings.num_replicas

    def _reconcile(
        self, app: ApplicationState, deployment: DeploymentState, release: ReleaseState
    ) -> None:
        """Start, stop and reconfigure replicas, to move a deployment towards its target.

        An old replica stops once a new one serves in its place.
        """
        up_to_date, old = [], []
        for replica in deployment.live_replicas():
            if deployment.is_up_to_date(replica) and not self._state.is_on_draining_node(replica):
                up_to_date.append(replica)
            elif replica.phase is ReplicaPhase.STARTING:
                self._stop(replica)
            else:
                old.append(replica)
        self._shrink(deployment, up_to_date, deployment.target_replicas)
        running = [replica for replica in up_to_date if replica.phase is ReplicaPhase.RUNNING]
        self._shrink(deployment, old, deployment.target_replicas - len(running), let_finish=True)
        if not self._waits_for_callees(app, deployment):
            self._start_missing(deployment, release, len(up_to_date))
        self._free_resources(app, deployment, release)
        self._reconfigure(deployment)
        if len(running) >= deployment.target_replicas:
            deployment.current_fault, deployment.cannot_start = None, False
            if all(self._now_s - each.running_since_s > _STABLE_AFTER_S for each in running):
                deployment.fault_streak, deployment.last_fault = 0, None

    def _waits_for_callees(self, app: ApplicationState, deployment: DeploymentState) -> bool:
        """True if the deployment's update must wait until those that it calls are rolled out.

        New code would otherwise call old. And on a full cluster a new caller could take the
        resources that a callee has given up, while the old caller cannot stop until that callee
        answers. A deployment does not wait once one of its replicas has failed.
        """
        callees = deployment.spec.callees if deployment.spec else ()
        if deployment.fault_streak or all(is_rolled_out(app.deployments[name]) for name in callees):
            deployment.freed_for_callee = False
            return False
        return deployment.freed_for_callee or any(
            not deployment.is_up_to_date(replica) and not self._state.is_on_draining_node(replica)
            for replica in deployment.live_replicas()
        )

    def _start_missing(
        self, deployment: DeploymentState, release: ReleaseState, up_to_date: int
    ) -> None:
        """Start the replicas that are missing, as far as the backoff and the surge allow."""
        if not (spec := deployment.spec) or deployment.failed:
            return
        if self._now_s < deployment.next_start_s:
            return
        # Replicas on a draining node do not count against the surge, since the node may not stay
        # long enough for them to move a few at a time.
        outdated = sum(
            not deployment.is_up_to_date(replica) and not self._state.is_on_draining_node(replica)
            for replica in deployment.in_rollout()
        )
        missing = deployment.target_replicas - up_to_date - max(outdated - deployment.max_surge, 0)
        for _ in range(missing):
            name = ReplicaName(deployment.id, spec.version, self._new_id())
            replica = DeploymentReplica(name, resources=spec.resources)
            deployment.replicas.append(replica)
            self.actions.append(StartReplica(replica, release))

    def _free_resources(
        self, app: ApplicationState, deployment: DeploymentState, release: ReleaseState
    ) -> None:
        """Stop old replicas before their successor is up, if the cluster says that it then fits."""
        blocked = list(filter(lacks_resources, deployment.in_phase(ReplicaPhase.STARTING)))
        # Resources that are being freed, or were freed after the reason was read, may be enough.
        if not blocked or any(
            each.in_phase(ReplicaPhase.STOPPING)
            or blocked[0].reason_at_s < each.last_end_s + _REASON_LAG_S
            for each in app.deployments.values()
        ):
            deployment.room_question = None
            return
        stoppable = stoppable_for(self._state, app, deployment, release)
        chosen = self._answer_on(deployment, blocked, stoppable) if stoppable else []
        for replica in chosen or ():
            self._stop(replica)
            donor = app.deployments[replica.name.deployment.name]
            donor.freed_for_callee |= donor is not deployment
            deployment.vacated_node |= any(map(self._state.must_leave, replica.node_ids))

    def _answer_on(
        self,
        deployment: DeploymentState,
        blocked: list[DeploymentReplica],
        stoppable: list[DeploymentReplica],
    ) -> list[DeploymentReplica] | None:
        """Return the replicas that the cluster says to stop, or None while it is being asked."""
        if asked := deployment.room_question:
            if asked.answer is None:
                return None
            is_same = set(asked.blocked) <= set(blocked) and set(asked.answer) <= set(stoppable)
            if is_same and self._now_s < asked.answered_s + _ANSWER_HOLDS_S:
                return asked.answer
        nodes = nodes_to_vacate(self._state, deployment)
        deployment.room_question = RoomQuestion(blocked, stoppable, nodes)
        self.actions.append(AskForRoom(deployment.room_question))
        return None

    def _reconfigure(self, deployment: DeploymentState) -> None:
        """Send the spec's live config to the replicas that lack it, a few at a time.

        The rest serve while a `reconfigure` blocks, and keep their config if it fails.
        """
        if not (spec := deployment.spec):
            return
        running = list(filter(deployment.is_up_to_date, deployment.in_phase(ReplicaPhase.RUNNING)))
        reconfiguring = [replica for replica in running if replica.pending_config]
        for replica in reconfiguring:
            # A reconfigure may take any time, unless a later release waits for it to end.
            timeout_s = spec.settings.pause_timeout_s + spec.settings.health_check_timeout_s
            late = self._now_s - replica.reconfigure_started_s > timeout_s
            if late and replica.pending_config != spec.live_config:
                self._stop(replica)
        due = [
            each
            for each in running
            if not each.pending_config and each.live_config != spec.live_config
        ]
        for replica in due[: max(deployment.max_surge - len(reconfiguring), 0)]:
            replica.pending_config, replica.reconfigure_started_s = spec.live_config, self._now_s
            self.actions.append(ReconfigureReplica(replica, spec.live_config))

    def _shrink(
        self,
        deployment: DeploymentState,
        replicas: list[DeploymentReplica],
        keep: int,
        let_finish: bool = False,
    ) -> None:
        """Stop all but `keep` of the replicas, and remove them from the list.

        With `let_finish`, one that is replaced only for a config first finishes its requests.
        """
        if (surplus := len(replicas) - max(keep, 0)) > 0:
            replicas.sort(key=stopping_order(self._state, deployment))
            for replica in replicas[:surplus]:
                if let_finish and replica.pause_timed_out:
                    replica.phase = ReplicaPhase.FINISHING
                    self.actions.append(FinishRequests(replica))
                else:
                    self._stop(replica)
            del replicas[:surplus]

    def _finish_rollout(self, app: ApplicationState, release: ReleaseState) -> None:
        """Remove the deployments that the release has dropped, and then mark it complete.

        They go last, because old replicas of the other deployments may still call them.
        """
        specs = release.specs or {}
        if release.failure or all(is_rolled_out(app.deployments[name]) for name in specs):
            self._remove(app, [name for name in app.deployments if name not in specs])
            if not release.failure and len(app.deployments) == len(specs):
                release.complete = True

    def _remove(self, app: ApplicationState, names: list[str]) -> None:
        """Stop all replicas of these deployments, and forget each one that has none left."""
        for name in names:
            app.deployments[name].target_replicas = 0
            for replica in app.deployments[name].replicas:
                if replica.phase is not ReplicaPhase.STOPPING:
                    self._stop(replica)
            if not app.deployments[name].replicas:
                del app.deployments[name]

    def _retire_old_releases(self, app: ApplicationState) -> None:
        """Retire the releases that are not needed, and record the outcome of the latest.

        Until the latest is complete, the oldest that could serve is kept to fall back on.
        """
        if not app.releases:
            return
        *earlier, last = app.releases
        usable = [r for r in earlier if (r.admitted or r.inherited) and not r.failure]
        kept = [] if last.complete else usable[:1]
        self.actions += [RetireRelease(release) for release in earlier if release not in kept]
        app.releases = [*kept, last]
        if (last.complete or last.failure) and not last.recorded:
            last.recorded = True
            self.actions.append(RecordOutcome(last))

    def _stop(self, replica: DeploymentReplica) -> None:
        replica.phase = ReplicaPhase.STOPPING
        self.actions.append(StopReplica(replica))
