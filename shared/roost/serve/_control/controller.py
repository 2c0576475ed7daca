"""The actor that keeps every application's replicas as its release wants them.

It stores nothing. Releases and replicas are named, detached actors, so a controller that starts
after a crash lists them and asks each what it is. Meanwhile routers use the replicas they know.
"""

import asyncio
import contextlib
import os
import secrets
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

import roost
from roost._pickled import pickled_as
from roost.actor import ActorHandle
from roost.core.model.states import NodeState
from roost.exceptions import RayError
from roost.sdk.api.actors import actors_to_stop
from roost.sdk.cluster_state.nodes import node_drains
from roost.serve._common import actor_names, discovery
from roost.serve._common.actor_names import ReleaseName, ReplicaName
from roost.serve._common.messages import ROUTES_KEY, DeploymentId, DeploymentTargets
from roost.serve._control import decide, routes, views
from roost.serve._control.actor_wrappers import (
    ReleaseWrapper,
    ReplicaWrapper,
    call_with_retries,
    remove_groups,
)
from roost.serve._control.long_poll import LongPollHost
from roost.serve._control.state import (
    ControllerState,
    DeploymentReplica,
    DeploymentState,
    NodeSummary,
    ReleaseState,
    ReplicaPhase,
    RoomQuestion,
)
from roost.serve._deploying.release import ReleaseHeader, ReleaseOutcome
from roost.serve._deploying.settings import DeploymentSettings
from roost.serve.schema import ApplicationStatusOverview

_STEP_EVERY_S = 0.25
_NODES_EVERY_S = 1.0
_ADOPT_EVERY_S = 10.0
_RECOVERY_TIMEOUT_S = 15.0
_PROGRESS_TIMEOUT_S = 0.5


@pickled_as("ServeController")
class ServeController:
    """Runs the reconcile loop, and answers drivers, routers and the proxy.

    Everything runs on one event loop, and a step never awaits, so it sees one consistent state.
    Stored handles list this actor's methods, so their names and parameters' order must stay.
    """

    def __init__(self) -> None:
        self._state = ControllerState()
        self._long_poll = LongPollHost()
        self._releases: dict[ReleaseName, ReleaseWrapper] = {}
        self._replicas: dict[ReplicaName, ReplicaWrapper] = {}
        # The actors that it manages or has lately ended. A listing can be older than such an end,
        # and must not cause the actor to be adopted again.
        self._known: set[ReleaseName | ReplicaName] = set()
        self._last_serial = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake_up = asyncio.Event()
        self._stepped = asyncio.Event()
        self._recovered = asyncio.Event()
        self._spawn(self._run())

    async def watch(self, key: str | DeploymentId, snapshot_id: str) -> tuple[str, Any] | None:
        """Long-poll the route table or a deployment's targets. See `LongPollHost.watch`."""
        await self._recovered.wait()
        return await self._long_poll.watch(key, snapshot_id)

    async def report_queue(self, deployment: DeploymentId, router: str, queued: int) -> None:
        """Note the length of a router's queue, and step at once if the deployment is at zero."""
        app = self._state.apps.get(deployment.app)
        if app and (found := app.deployments.get(deployment.name)):
            found.scaling.queues[router] = time.monotonic(), queued
            if not found.target_replicas:
                self._wake_up.set()

    async def next_serial(self) -> int:
        """Return a serial above that of every release that exists, whatever the clock says.

        The clock only keeps a new controller from repeating a serial whose release is on its way.
        """
        await self._recovered.wait()
        self._last_serial = max(time.time_ns(), self._last_serial + 1)
        return self._last_serial

    async def deploy(self, name: ReleaseName, actor: ActorHandle[Any]) -> None:
        """Take on a new release. Return once it is admitted or has failed.

        An imported release must be built before that, so for one of those this does not wait.
        """
        await self._recovered.wait()
        # This call raises if the release's actor could not start.
        header: ReleaseHeader = await actor.header.remote()
        self._add_release(name, actor, header)
        await self._wait_until(lambda: self._has_taken_effect(name) or header.imported)

    async def progress(self, name: ReleaseName) -> ApplicationStatusOverview | None:
        """Return the application's status, or None if the release was replaced or deleted.

        It answers as soon as the release has an outcome, or else after a short timeout.
        """

        def is_last() -> bool:
            app = self._state.apps.get(name.app)
            return bool(app and app.releases and app.releases[-1].name == name)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_TIMEOUT_S):
                await self._wait_until(
                    lambda: not is_last() or self._releases[name].release.recorded
                )
        await self._recovered.wait()
        return views.app_status(self._state, self._state.apps[name.app]) if is_last() else None

    async def delete(self, app_names: list[str] | None, wait: bool) -> None:
        """Delete these applications, or all for None. With `wait`, return when they are gone."""
        await self._recovered.wait()
        apps = [a for a in self._state.apps.values() if app_names is None or a.name in app_names]
        ended = [self._releases.pop(release.name) for app in apps for release in app.releases]
        for app in apps:
            app.releases = []
        # The oldest release is killed first, or a crash in between would bring back an old version.
        for wrapper in ended:
            await wrapper.retire()
        await self._wait_until(
            lambda: not wait or all(app.releases or not app.deployments for app in apps)
        )

    async def status(self) -> dict[str, ApplicationStatusOverview]:
        await self._recovered.wait()
        return {name: views.app_status(self._state, app) for name, app in self._state.apps.items()}

    async def ingress_of(self, app_name: str) -> str | None:
        """Return the name of the application's serving ingress, or None if it has none."""
        await self._recovered.wait()
        app = self._state.apps.get(app_name)
        release = routes.serving_release(app) if app else None
        return release.ingress if release else None

    async def imported_applications(self) -> list[str]:
        """Return the names of the applications whose latest release came from an import path."""
        await self._recovered.wait()
        apps = self._state.apps.values()
        return [app.name for app in apps if app.releases and app.releases[-1].imported]

    async def _run(self) -> NoReturn:
        """Recover, and then step whenever something has changed, and at intervals besides."""
        await self._recover()
        self._spawn(self._every(_NODES_EVERY_S, self._read_nodes))
        self._spawn(self._every(_ADOPT_EVERY_S, self._adopt_actors))
        while True:
            self._wake_up.clear()
            self._step()
            self._recovered.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STEP_EVERY_S if self._state.apps else None):
                    await self._wake_up.wait()

    def _step(self) -> None:
        """Decide, start the actions, publish the result, and wake those who wait for a step."""
        for action in decide.decide(self._state, time.monotonic(), lambda: secrets.token_hex(4)):
            self._perform(action)
        self._replicas = {k: each for k, each in self._replicas.items() if not each.replica.ended}
        published: dict[str | DeploymentId, Any] = {ROUTES_KEY: routes.routes_of(self._state)}
        for app in self._state.apps.values():
            published |= {each.id: self._targets_of(each) for each in app.deployments.values()}
        self._long_poll.publish(published)
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _perform(self, action: decide.Action) -> None:
        """Start one action through the wrapper of its release or replica, without waiting."""
        match action:
            case decide.StartReplica(replica, release):
                release_actor = self._releases[release.name].actor
                creation = release_actor.start_replica.remote(replica.name, frozenset())
                self._wrap_replica(replica, creation.as_future())
            case decide.ReconfigureReplica(replica, live_config):
                self._replicas[replica.name].reconfigure(live_config)
            case decide.FinishRequests(replica):
                self._replicas[replica.name].finish()
            case decide.StopReplica(replica):
                self._replicas[replica.name].stop()
            case decide.AskForRoom(question):
                self._spawn(self._ask_for_room(question))
            case decide.RecordOutcome(release):
                self._releases[release.name].record()
            case decide.RetireRelease(release):
                self._spawn(self._releases.pop(release.name).retire())

    async def _ask_for_room(self, question: RoomQuestion) -> None:
        """Ask the GCS which replicas to stop, and write its answer into the question."""
        actors = {each.replica: each.actor for each in self._replicas.values() if each.actor}
        blocked = [actors[each] for each in question.blocked if each in actors]
        stoppable = [each for each in question.stoppable if each in actors]
        chosen = await call_with_retries(
            actors_to_stop, blocked, [actors[x] for x in stoppable], question.draining_node_ids
        )
        question.answer, question.answered_s = [stoppable[at] for at in chosen], time.monotonic()
        self._wake_up.set()

    def _targets_of(self, deployment: DeploymentState) -> DeploymentTargets:
        """Return what the controller publishes to a deployment's routers."""
        settings = deployment.spec.settings if deployment.spec else DeploymentSettings()
        actors = {
            replica.name.id: actor
            for replica in deployment.in_phase(ReplicaPhase.RUNNING)
            if (actor := self._replicas[replica.name].actor)
        }
        problem = "" if actors else views.summary_of(deployment)
        return DeploymentTargets(
            actors,
            settings.max_ongoing_requests,
            settings.max_queued_requests,
            autoscales=settings.autoscaling_config is not None,
            failure=problem if deployment.failed or deployment.cannot_start else "",
            problem=problem,
            infeasible=not actors and views.is_infeasible(deployment),
            models={each.name.id: each.models for each in deployment.replicas if each.models},
        )

    async def _recover(self) -> None:
        """Adopt the existing actors, and wait until each has answered or has a reason not to.

        Deciding any sooner would replace replicas that are serving.
        """

        def all_have_answered() -> bool:
            releases = [wrapper.release for wrapper in self._releases.values()]
            replicas = [wrapper.replica for wrapper in self._replicas.values()]
            return all(r.specs or r.failure or r.reason for r in releases) and all(
                r.live_config or r.fault or r.reason for r in replicas
            )

        await self._adopt_actors()
        await self._read_nodes()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_TIMEOUT_S):
                while not all_have_answered():
                    await self._wake_up.wait()
                    self._wake_up.clear()

    async def _adopt_actors(self) -> None:
        """Adopt the releases and replicas that are unknown, and remove orphaned groups."""
        ended = self._known - self._replicas.keys() - self._releases.keys()
        listed = {
            name: namespace
            for text, namespace in (await call_with_retries(discovery.namespaces_by_name)).items()
            if (name := actor_names.parse(text))
        }
        # An ended release that is still listed is being killed, so it stays known. An ended replica
        # that is listed was created after it was given up, so it is adopted again.
        self._known -= {n for n in ended if isinstance(n, ReplicaName) or n not in listed}
        releases = Counter(name.app for name in listed if isinstance(name, ReleaseName))
        serials = (name.serial for name in listed if isinstance(name, ReleaseName))
        self._last_serial = max([self._last_serial, *serials])
        # Releases come first, since a replica that has none is stopped.
        for name in sorted(listed, key=lambda name: isinstance(name, ReplicaName)):
            if name in self._known:
                continue
            actor = await call_with_retries(discovery.find_actor, str(name), listed[name])
            if actor is None:
                continue
            if isinstance(name, ReleaseName):
                await self._adopt_release(name, actor, alone=releases[name.app] == 1)
            elif hasattr(actor, "models_after"):
                self._adopt_replica(name, actor)
            else:
                # This replica was still waiting to start when Roost was upgraded. Its stored handle
                # lists only the methods that replicas had then, and lacks the newest.
                with contextlib.suppress(RayError):
                    await call_with_retries(roost.kill, actor)
        apps = self._state.apps.values()
        if not self._recovered.is_set() or any(
            each.may_have_groups for app in apps for each in app.deployments.values()
        ):
            await call_with_retries(remove_groups, self._is_orphaned_group)

    async def _adopt_release(self, name: ReleaseName, actor: ActorHandle[Any], alone: bool) -> None:
        """Take on a release that was found by name. `alone` says that it is its app's only one."""
        with contextlib.suppress(RayError):
            header: ReleaseHeader = await actor.header.remote()
            if header.outcome is None and alone:
                # The actor has restarted, as with the head. Counting the release as complete keeps
                # a fault while the cluster comes back from failing it for good.
                header = header._replace(outcome=ReleaseOutcome(complete=True))
            self._add_release(name, actor, header)

    def _adopt_replica(self, name: ReplicaName, actor: ActorHandle[Any]) -> None:
        deployment = self._state.app(name.deployment.app).deployment(name.deployment.name)
        deployment.replicas.append(replica := DeploymentReplica(name))
        deployment.may_have_groups = True
        # The actor exists already, so its "creation" is an awaitable that returns it at once.
        self._wrap_replica(replica, asyncio.sleep(0, actor))

    def _add_release(
        self, name: ReleaseName, actor: ActorHandle[Any], header: ReleaseHeader
    ) -> None:
        """Add a release to the state and start its wrapper, unless it is already known."""
        if name in self._known:
            return
        self._known.add(name)
        self._last_serial = max(self._last_serial, name.serial)
        release = ReleaseState(
            name, header.route_prefix, header.imported, deployed_s=header.deployed_s
        )
        release.complete, release.failure = header.outcome or ReleaseOutcome()
        release.inherited = not self._recovered.is_set()
        releases = self._state.app(name.app).releases
        releases[:] = sorted([*releases, release], key=lambda each: each.name)
        self._releases[name] = ReleaseWrapper(release, actor, self._wake_up.set)
        self._wake_up.set()

    def _wrap_replica(
        self, replica: DeploymentReplica, creation: Awaitable[ActorHandle[Any]]
    ) -> None:
        app, name = replica.name.deployment
        deployment = self._state.apps[app].deployments[name]
        self._known.add(replica.name)
        self._replicas[replica.name] = ReplicaWrapper(
            deployment, replica, creation, self._wake_up.set
        )

    def _is_orphaned_group(self, name: str) -> bool:
        """True if this is the name of a replica's group, and no such replica is known.

        This runs on another thread, after the groups were listed. A replica is known before its
        group is created, so a new replica's group is never taken for an orphan.
        """
        known = [each for each in list(self._known) if isinstance(each, ReplicaName)]
        return actor_names.is_replica_group_name(name) and all(each.group != name for each in known)

    def _has_taken_effect(self, name: ReleaseName) -> bool:
        """True if the release has been admitted, has failed, or is gone."""
        wrapper = self._releases.get(name)
        return wrapper is None or wrapper.release.admitted or bool(wrapper.release.failure)

    async def _read_nodes(self) -> None:
        if not self._state.apps:
            return
        rows = {row["NodeID"]: row for row in await call_with_retries(roost.nodes) if row["Alive"]}
        any_drains = any(row["State"] == NodeState.DRAINING for row in rows.values())
        # This is the later look, so it decides: a drain may have been called off between the two.
        drains = await call_with_retries(node_drains) if any_drains else {}
        self._state.nodes = {
            id: NodeSummary(
                row["IsHead"],
                id in drains,
                row["Resources"],
                row["Available"],
                drains.get(id, False),
            )
            for id, row in rows.items()
        }

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        """Ask for a step, and wait until `condition` is true after one.

        What was published then agrees with the condition.
        """
        self._wake_up.set()
        while True:
            await self._stepped.wait()
            if condition():
                return

    async def _every(self, period_s: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            await asyncio.sleep(period_s)
            await work()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a background task. If it raises, the process exits and the actor restarts."""

        async def exit_on_error() -> None:
            try:
                await coroutine
            except Exception:
                # A controller that starts afresh is of more use than one that has stopped in part.
                traceback.print_exc()
                os._exit(1)

        self._tasks.add(task := asyncio.create_task(exit_on_error()))
        task.add_done_callback(self._tasks.discard)
