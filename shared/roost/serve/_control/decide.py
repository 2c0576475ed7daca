"""The controller's step: from what it knows, to what it does next. Time and ids are inputs."""

from collections.abc import Callable
from typing import NamedTuple

from roost.serve._control import autoscaling
from roost.serve._control.spreading import spread_of
from roost.serve._control.state import App, Deployment, Phase, Release, Replica, State
from roost.serve._control.stopping import lacks_room, stopping_order, would_help
from roost.serve._names import ReplicaName
from roost.serve._records import Tuning

_STARTS_PER_REPLICA = 3
# A replica that has run for this long shows that its deployment is not crashing over and over.
_STEADY_AFTER_S = 30.0
# For the cluster to give a stopped replica's room to a waiting one, and for its reason to show it.
_ROOM_SETTLES_S = 1.0


class Start(NamedTuple):
    replica: Replica
    release: Release


class Tune(NamedTuple):
    replica: Replica
    tuning: Tuning


class Finish(NamedTuple):
    """Let a replica end its requests, however long they take."""

    replica: Replica


class Stop(NamedTuple):
    replica: Replica


class Record(NamedTuple):
    """Tell a release's actor how it has turned out."""

    release: Release


class Retire(NamedTuple):
    release: Release


Action = Start | Tune | Finish | Stop | Record | Retire


def decide(state: State, now_s: float, new_id: Callable[[], str]) -> list[Action]:
    """The state already shows the actions as begun."""
    step = _Step(state, now_s, new_id)
    for app in list(state.apps.values()):
        step.advance(app)
    return step.actions


def is_rolled_out(deployment: Deployment) -> bool:
    """Whether its plan is in force. Replicas that only autoscaling has added need not be up."""
    if (plan := deployment.plan) is None:
        return False
    needed = deployment.wanted
    if config := plan.settings.autoscaling_config:
        needed = min(needed, max(autoscaling.initial_count(config), 1))
    running = deployment.in_phase(Phase.RUNNING)
    return (
        len(running) >= needed
        and all(map(deployment.is_current, deployment.in_rollout()))
        and all(replica.tuning == plan.tuning for replica in running)
        and not deployment.in_phase(Phase.STOPPING)
    )


class _Step:
    def __init__(self, state: State, now_s: float, new_id: Callable[[], str]) -> None:
        self._state = state
        self._now_s = now_s
        self._new_id = new_id
        self.actions: list[Action] = []

    def advance(self, app: App) -> None:
        self._admit(app)
        for deployment in app.deployments.values():
            self._take_news(app, deployment)
        if (release := app.active) and release.plans is not None:
            for name in release.plans:
                self._follow(app.deployment(name), release)
            for name in release.plans:
                self._reconcile(app, app.deployments[name], release)
            self._finish_rollout(app, release)
        elif not app.releases:
            self._remove(app, list(app.deployments))
        self._tidy_releases(app)
        if not app.releases and not app.deployments:
            del self._state.apps[app.name]

    def _admit(self, app: App) -> None:
        for release in app.releases:
            if release.plans is None or release.admitted or release.failure:
                continue
            if release is app.releases[-1] and (rival := self._holder_of_route(release)):
                release.failure = (
                    f"its route_prefix {release.route_prefix} is being used by the application "
                    f"{rival.name}; give it another, or delete that one"
                )
            else:
                release.admitted = True

    def _holder_of_route(self, release: Release) -> App | None:
        for app in self._state.apps.values():
            sound = [each for each in app.releases if not each.failure]
            if app.name == release.name.app or not (claim := sound[-1] if sound else app.active):
                continue
            first = claim.admitted or claim.name.serial < release.name.serial
            if first and release.route_prefix and claim.route_prefix == release.route_prefix:
                return app
        return None

    def _take_news(self, app: App, deployment: Deployment) -> None:
        setbacks = deployment.setbacks
        for replica in list(deployment.replicas):
            if replica.ended:
                deployment.replicas.remove(replica)
                deployment.last_end_s = self._now_s
            elif replica.phase is Phase.STOPPING:
                continue
            elif replica.finished:
                self._stop(replica)
            elif replica.fault:
                self._on_fault(app, deployment, replica)
                # Replicas that die together, as with their node, count once.
                deployment.setbacks = setbacks + 1
            elif replica.tuning_error:
                self._on_tuning_error(app, deployment, replica)
            elif replica.phase is Phase.STARTING and replica.tuning:
                replica.phase, replica.running_since_s = Phase.RUNNING, self._now_s
                deployment.made_room = False
                if deployment.is_current(replica):
                    deployment.failed_starts, deployment.cannot_start = 0, False
        if deployment.setbacks > max(setbacks, 1):
            deployment.next_start_s = self._now_s + deployment.pause_s

    def _on_fault(self, app: App, deployment: Deployment, replica: Replica) -> None:
        never_ran, fault, plan = replica.phase is Phase.STARTING, replica.fault, deployment.plan
        self._stop(replica)
        if not (fault and plan and deployment.is_current(replica)):
            return
        deployment.trouble = deployment.last_fault = (
            f"a replica {'could not start' if never_ran else 'failed'}: {fault.text}"
        )
        if not never_ran:
            return
        deployment.failed_starts += 1
        tries = _STARTS_PER_REPLICA * deployment.wanted
        if fault.final or deployment.failed_starts >= min(
            tries, plan.settings.max_constructor_retry_count
        ):
            deployment.cannot_start = True
            self._fail(app, deployment)

    def _on_tuning_error(self, app: App, deployment: Deployment, replica: Replica) -> None:
        error, tuning = replica.tuning_error, replica.tuning_to
        replica.tuning_error, replica.tuning_to = "", None
        if deployment.plan is None or tuning != deployment.plan.tuning:
            return
        deployment.trouble = f"a replica could not be reconfigured: {error}"
        self._fail(app, deployment)
        # If there is an older release to go back to, the replica is given that one's tuning.
        if app.active and app.active.name.serial == deployment.serial:
            self._stop(replica)

    def _fail(self, app: App, deployment: Deployment) -> None:
        """Only a release that is still rolling out can fail. After that, it keeps trying."""
        release = app.releases[-1] if app.releases else None
        if release and release.name.serial == deployment.serial and not release.complete:
            deployment.failed = True
            release.failure = release.failure or f"{deployment.id.name}: {deployment.trouble}"

    def _follow(self, deployment: Deployment, release: Release) -> None:
        plan = (release.plans or {})[deployment.id.name]
        config = plan.settings.autoscaling_config
        if deployment.serial != release.name.serial:
            deployment.plan, deployment.serial = plan, release.name.serial
            deployment.trouble = deployment.last_fault = ""
            deployment.failed = deployment.cannot_start = False
            deployment.made_room = deployment.gave_room = False
            deployment.failed_starts = deployment.setbacks = 0
            deployment.next_start_s = 0.0
            deployment.has_had_groups |= bool(plan.settings.placement_group_bundles)
            if config:
                count = deployment.wanted or len(deployment.living())
                deployment.wanted = autoscaling.clamped(
                    config, count or autoscaling.initial_count(config)
                )
        if config:
            deployment.wanted = autoscaling.wanted_count(deployment, config, self._now_s)
        else:
            deployment.wanted = plan.settings.num_replicas

    def _reconcile(self, app: App, deployment: Deployment, release: Release) -> None:
        """An old replica stops once a new one serves in its place."""
        for replica in spread_of(deployment).misled:
            self._stop(replica)
        current, old = [], []
        for replica in deployment.living():
            if deployment.is_current(replica) and not self._state.is_leaving(replica):
                current.append(replica)
            elif replica.phase is Phase.STARTING:
                self._stop(replica)
            else:
                old.append(replica)
        self._shrink(deployment, current, deployment.wanted)
        running = [replica for replica in current if replica.phase is Phase.RUNNING]
        self._shrink(deployment, old, deployment.wanted - len(running), patient=True)
        if not self._waits_for_callees(app, deployment):
            self._start_missing(deployment, release, len(current))
        self._make_room(app, deployment, release)
        self._tune(deployment)
        if len(running) >= deployment.wanted:
            deployment.trouble, deployment.cannot_start = "", False
            if all(self._now_s - each.running_since_s > _STEADY_AFTER_S for each in running):
                deployment.setbacks, deployment.last_fault = 0, ""

    def _waits_for_callees(self, app: App, deployment: Deployment) -> bool:
        """Old replicas are replaced only after those that they call, unless one of them fails.

        New code would otherwise call old. And on a full cluster a new caller could take the room
        that a callee has given up, while the old caller cannot stop until that callee answers.
        """
        callees = deployment.plan.callees if deployment.plan else ()
        if deployment.setbacks or all(is_rolled_out(app.deployments[name]) for name in callees):
            deployment.gave_room = False
            return False
        return deployment.gave_room or any(
            not deployment.is_current(replica) and not self._state.is_leaving(replica)
            for replica in deployment.living()
        )

    def _start_missing(self, deployment: Deployment, release: Release, current: int) -> None:
        if not (plan := deployment.plan) or deployment.failed:
            return
        if self._now_s < deployment.next_start_s:
            return
        # Those on a leaving node are not counted, as it may not wait for them to move in turn.
        outdated = sum(
            not deployment.is_current(replica) and not self._state.is_leaving(replica)
            for replica in deployment.in_rollout()
        )
        missing = deployment.wanted - current - max(outdated - deployment.surge, 0)
        spread = spread_of(deployment)
        for _ in range(min(missing, spread.room)):
            name = ReplicaName(deployment.id, plan.version, self._new_id())
            replica = Replica(name, avoids=spread.full_nodes, resources=plan.resources)
            deployment.replicas.append(replica)
            self.actions.append(Start(replica, release))

    def _make_room(self, app: App, deployment: Deployment, release: Release) -> None:
        """Where the cluster cannot hold both, an old replica goes before its successor is up."""
        blocked = next(filter(lacks_room, deployment.in_phase(Phase.STARTING)), None)
        if blocked is None or any(
            each.in_phase(Phase.STOPPING) or blocked.reason_at_s < each.last_end_s + _ROOM_SETTLES_S
            for each in app.deployments.values()
        ):
            return
        for replica in deployment.in_phase(Phase.FINISHING):
            if would_help(self._state, replica, blocked, again=deployment.made_room):
                self._stop(replica)
                deployment.made_room = True
                return
        if not deployment.made_room and self._vacate_node(deployment):
            deployment.made_room = True
            return
        plans = release.plans or {}
        # Outermost first, and all before the dropped ones, so that no old caller loses its callee.
        callers = [name for name in reversed(plans) if deployment.id.name in plans[name].callees]
        dropped = [name for name in app.deployments if name not in plans]
        for name in (deployment.id.name, *callers, *dropped):
            owner = app.deployments[name]
            useful = [
                replica
                for replica in owner.in_phase(Phase.RUNNING)
                if (name in dropped or not owner.is_current(replica))
                and would_help(self._state, replica, blocked, again=deployment.made_room)
            ]
            if useful:
                self._shrink(owner, useful, len(useful) - 1)
                deployment.made_room = True
                owner.gave_room |= name in callers
                return

    def _vacate_node(self, deployment: Deployment) -> bool:
        """A leaving node may hold the place under a cap that its successor needs.

        It may not, too, so some replica elsewhere has to be left to serve.
        """
        running = deployment.in_phase(Phase.RUNNING)
        for node_id in sorted({key for replica in running for key in replica.node_ids}):
            there = [replica for replica in running if node_id in replica.node_ids]
            if self._state.is_draining(node_id) and len(there) < len(running):
                self._shrink(deployment, there, 0)
                return True
        return False

    def _tune(self, deployment: Deployment) -> None:
        """A few at a time, so that the rest serve while a reconfigure blocks, or if it fails."""
        if not (plan := deployment.plan):
            return
        running = list(filter(deployment.is_current, deployment.in_phase(Phase.RUNNING)))
        busy = [replica for replica in running if replica.tuning_to]
        for replica in busy:
            # A reconfigure may take any time, unless a later release waits for it to end.
            patience_s = plan.settings.longest_pause_s + plan.settings.health_check_timeout_s
            late = self._now_s - replica.tuning_since_s > patience_s
            if late and replica.tuning_to != plan.tuning:
                self._stop(replica)
        due = [each for each in running if not each.tuning_to and each.tuning != plan.tuning]
        for replica in due[: max(deployment.surge - len(busy), 0)]:
            replica.tuning_to, replica.tuning_since_s = plan.tuning, self._now_s
            self.actions.append(Tune(replica, plan.tuning))

    def _shrink(
        self, deployment: Deployment, replicas: list[Replica], keep: int, patient: bool = False
    ) -> None:
        """Stops all but `keep`, and takes them off the list.

        If `patient`, those that are replaced only for a config first finish their requests.
        """
        if (surplus := len(replicas) - max(keep, 0)) > 0:
            replicas.sort(key=stopping_order(self._state, deployment))
            for replica in replicas[:surplus]:
                if patient and replica.keeps_config:
                    replica.phase = Phase.FINISHING
                    self.actions.append(Finish(replica))
                else:
                    self._stop(replica)
            del replicas[:surplus]

    def _finish_rollout(self, app: App, release: Release) -> None:
        """Deployments that it has dropped go last, as old replicas of the others may call them."""
        plans = release.plans or {}
        if release.failure or all(is_rolled_out(app.deployments[name]) for name in plans):
            self._remove(app, [name for name in app.deployments if name not in plans])
            if not release.failure and len(app.deployments) == len(plans):
                release.complete = True

    def _remove(self, app: App, names: list[str]) -> None:
        for name in names:
            app.deployments[name].wanted = 0
            for replica in app.deployments[name].replicas:
                if replica.phase is not Phase.STOPPING:
                    self._stop(replica)
            if not app.deployments[name].replicas:
                del app.deployments[name]

    def _tidy_releases(self, app: App) -> None:
        """Keeps the last, and until that is complete the oldest that could serve."""
        if not app.releases:
            return
        *earlier, last = app.releases
        usable = [r for r in earlier if (r.admitted or r.inherited) and not r.failure]
        kept = [] if last.complete else usable[:1]
        self.actions += [Retire(release) for release in earlier if release not in kept]
        app.releases = [*kept, last]
        if (last.complete or last.failure) and not last.recorded:
            last.recorded = True
            self.actions.append(Record(last))

    def _stop(self, replica: Replica) -> None:
        replica.phase = Phase.STOPPING
        self.actions.append(Stop(replica))
