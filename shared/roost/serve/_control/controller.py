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
from roost.exceptions import RayError
from roost.serve import _link, _names
from roost.serve._control import decide, views
from roost.serve._control.board import Board
from roost.serve._control.keepers import (
    ReleaseKeeper,
    ReplicaKeeper,
    persistently,
    remove_groups,
)
from roost.serve._control.state import Deployment, Node, Phase, Release, Replica, State
from roost.serve._names import ReleaseName, ReplicaName
from roost.serve._records import ROUTES, DeploymentId, Targets
from roost.serve._release import Header, Outcome
from roost.serve._settings import Settings
from roost.serve.schema import ApplicationStatusOverview

_STEP_EVERY_S = 0.25
_NODES_EVERY_S = 1.0
_SEARCH_EVERY_S = 10.0
_RECOVERY_PATIENCE_S = 15.0
_PROGRESS_POLL_S = 0.5


@pickled_as("ServeController")
class ServeController:
    def __init__(self) -> None:
        self._state = State()
        self._board = Board()
        self._releases: dict[ReleaseName, ReleaseKeeper] = {}
        self._replicas: dict[ReplicaName, ReplicaKeeper] = {}
        # The actors that it has, or has lately ended. A listing may be older than such an end.
        self._known: set[ReleaseName | ReplicaName] = set()
        self._last_serial = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._stepped = asyncio.Event()
        self._recovered = asyncio.Event()
        self._spawn(self._run())

    async def watch(self, key: str | DeploymentId, stamp: str) -> tuple[str, Any] | None:
        await self._recovered.wait()
        return await self._board.watch(key, stamp)

    async def report_queue(self, deployment: DeploymentId, router: str, queued: int) -> None:
        app = self._state.apps.get(deployment.app)
        if app and (found := app.deployments.get(deployment.name)):
            found.scaling.queues[router] = time.monotonic(), queued
            if not found.wanted:
                self._news.set()

    async def next_serial(self) -> int:
        """Higher than that of any release that exists, whatever the clock says.

        The clock only keeps a new controller from repeating a serial whose release is on its way.
        """
        await self._recovered.wait()
        self._last_serial = max(time.time_ns(), self._last_serial + 1)
        return self._last_serial

    async def deploy(self, name: ReleaseName, actor: ActorHandle[Any]) -> None:
        await self._recovered.wait()
        # It raises if the release could not start.
        header: Header = await actor.header.remote()
        self._add_release(name, actor, header)
        await self._until(lambda: self._has_taken_effect(name) or header.imported)

    async def progress(self, name: ReleaseName) -> ApplicationStatusOverview | None:
        """Soon, or at once when it has an outcome. None if it has been replaced or deleted."""

        def is_last() -> bool:
            app = self._state.apps.get(name.app)
            return bool(app and app.releases and app.releases[-1].name == name)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_POLL_S):
                await self._until(lambda: not is_last() or self._releases[name].release.recorded)
        await self._recovered.wait()
        return views.app_status(self._state, self._state.apps[name.app]) if is_last() else None

    async def delete(self, app_names: list[str] | None, wait: bool) -> None:
        """None is all of them."""
        await self._recovered.wait()
        apps = [a for a in self._state.apps.values() if app_names is None or a.name in app_names]
        ended = [self._releases.pop(release.name) for app in apps for release in app.releases]
        for app in apps:
            app.releases = []
        # Oldest first, or a crash in between would bring back an old version.
        for keeper in ended:
            await keeper.retire()
        await self._until(
            lambda: not wait or all(app.releases or not app.deployments for app in apps)
        )

    async def status(self) -> dict[str, ApplicationStatusOverview]:
        await self._recovered.wait()
        return {name: views.app_status(self._state, app) for name, app in self._state.apps.items()}

    async def ingress_of(self, app_name: str) -> str | None:
        await self._recovered.wait()
        app = self._state.apps.get(app_name)
        return release.ingress if app and (release := views.serving_release(app)) else None

    async def imported_applications(self) -> list[str]:
        await self._recovered.wait()
        apps = self._state.apps.values()
        return [app.name for app in apps if app.releases and app.releases[-1].imported]

    async def _run(self) -> NoReturn:
        await self._recover()
        self._spawn(self._every(_NODES_EVERY_S, self._read_nodes))
        self._spawn(self._every(_SEARCH_EVERY_S, self._search))
        while True:
            self._news.clear()
            self._step()
            self._recovered.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_STEP_EVERY_S if self._state.apps else None):
                    await self._news.wait()

    def _step(self) -> None:
        for action in decide.decide(self._state, time.monotonic(), lambda: secrets.token_hex(4)):
            self._perform(action)
        self._replicas = {k: each for k, each in self._replicas.items() if not each.replica.ended}
        published: dict[str | DeploymentId, Any] = {ROUTES: views.routes_of(self._state)}
        for app in self._state.apps.values():
            published |= {each.id: self._targets_of(each) for each in app.deployments.values()}
        self._board.publish(published)
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _perform(self, action: decide.Action) -> None:
        match action:
            case decide.Start(replica, release):
                maker = self._releases[release.name].actor
                creation = maker.start_replica.remote(replica.name, replica.avoids)
                self._keep(replica, creation.as_future())
            case decide.Tune(replica, tuning):
                self._replicas[replica.name].tune(tuning)
            case decide.Finish(replica):
                self._replicas[replica.name].finish()
            case decide.Stop(replica):
                self._replicas[replica.name].stop()
            case decide.Record(release):
                self._releases[release.name].record()
            case decide.Retire(release):
                self._spawn(self._releases.pop(release.name).retire())

    def _targets_of(self, deployment: Deployment) -> Targets:
        settings = deployment.plan.settings if deployment.plan else Settings()
        actors = {
            replica.name.id: actor
            for replica in deployment.in_phase(Phase.RUNNING)
            if (actor := self._replicas[replica.name].actor)
        }
        trouble = "" if actors else views.summary_of(deployment)
        return Targets(
            actors,
            settings.max_ongoing_requests,
            settings.max_queued_requests,
            autoscales=settings.autoscaling_config is not None,
            failure=trouble if deployment.failed or deployment.cannot_start else "",
            trouble=trouble,
            hopeless=not actors and views.is_hopeless(deployment),
        )

    async def _recover(self) -> None:
        """Decides nothing until it has heard from all, or it would replace replicas that serve."""

        def is_heard() -> bool:
            releases = [keeper.release for keeper in self._releases.values()]
            replicas = [keeper.replica for keeper in self._replicas.values()]
            return all(r.plans or r.failure or r.reason for r in releases) and all(
                r.tuning or r.fault or r.reason for r in replicas
            )

        await self._search()
        await self._read_nodes()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_PATIENCE_S):
                while not is_heard():
                    await self._news.wait()
                    self._news.clear()

    async def _search(self) -> None:
        """Adopts the releases and replicas that it does not know, as after a crash."""
        ended = self._known - self._replicas.keys() - self._releases.keys()
        listed = {
            name: namespace
            for text, namespace in (await persistently(_link.namespaces_by_name)).items()
            if (name := _names.parse(text))
        }
        # A release that is still listed is being killed. A replica was made after it was given up.
        self._known -= {n for n in ended if isinstance(n, ReplicaName) or n not in listed}
        releases = Counter(name.app for name in listed if isinstance(name, ReleaseName))
        serials = (name.serial for name in listed if isinstance(name, ReleaseName))
        self._last_serial = max([self._last_serial, *serials])
        # Releases come first, since a replica that has none is stopped.
        for name in sorted(listed, key=lambda name: isinstance(name, ReplicaName)):
            if name not in self._known and (
                actor := await persistently(_link.find, str(name), listed[name])
            ):
                if isinstance(name, ReleaseName):
                    await self._adopt_release(name, actor, alone=releases[name.app] == 1)
                elif hasattr(actor, "begin"):
                    self._adopt_replica(name, actor)
                else:
                    # It was still waiting to start when Roost was upgraded. Its stored handle
                    # lists only the methods that replicas had then, so no router could call it.
                    with contextlib.suppress(RayError):
                        await persistently(roost.kill, actor)
        apps = self._state.apps.values()
        if not self._recovered.is_set() or any(
            each.has_had_groups for app in apps for each in app.deployments.values()
        ):
            await persistently(remove_groups, self._is_stray_group)

    async def _adopt_release(self, name: ReleaseName, actor: ActorHandle[Any], alone: bool) -> None:
        with contextlib.suppress(RayError):
            header: Header = await actor.header.remote()
            if header.outcome is None and alone:
                # The head has restarted. A fault while the cluster comes back must not be final.
                header = header._replace(outcome=Outcome(complete=True))
            self._add_release(name, actor, header)

    def _adopt_replica(self, name: ReplicaName, actor: ActorHandle[Any]) -> None:
        deployment = self._state.app(name.deployment.app).deployment(name.deployment.name)
        deployment.replicas.append(replica := Replica(name))
        deployment.has_had_groups = True
        self._keep(replica, asyncio.sleep(0, actor))

    def _add_release(self, name: ReleaseName, actor: ActorHandle[Any], header: Header) -> None:
        if name in self._known:
            return
        self._known.add(name)
        self._last_serial = max(self._last_serial, name.serial)
        release = Release(name, header.route_prefix, header.imported, deployed_s=header.deployed_s)
        release.complete, release.failure = header.outcome or Outcome()
        release.inherited = not self._recovered.is_set()
        releases = self._state.app(name.app).releases
        releases[:] = sorted([*releases, release], key=lambda each: each.name)
        self._releases[name] = ReleaseKeeper(release, actor, self._news.set)
        self._news.set()

    def _keep(self, replica: Replica, creation: Awaitable[ActorHandle[Any]]) -> None:
        app, name = replica.name.deployment
        deployment = self._state.apps[app].deployments[name]
        self._known.add(replica.name)
        self._replicas[replica.name] = ReplicaKeeper(deployment, replica, creation, self._news.set)

    def _is_stray_group(self, name: str) -> bool:
        """On another thread, after the groups were listed: a replica is known before its group."""
        known = [each for each in list(self._known) if isinstance(each, ReplicaName)]
        return _names.is_replicas_group(name) and all(each.group != name for each in known)

    def _has_taken_effect(self, name: ReleaseName) -> bool:
        keeper = self._releases.get(name)
        return keeper is None or keeper.release.admitted or bool(keeper.release.failure)

    async def _read_nodes(self) -> None:
        if self._state.apps:
            self._state.nodes = {
                row["NodeID"]: Node(
                    row["IsHead"], row["State"] == "DRAINING", row["Resources"], row["Available"]
                )
                for row in await persistently(roost.nodes)
                if row["Alive"]
            }

    async def _until(self, condition: Callable[[], object]) -> None:
        """It is tried after each step, so that what was published agrees with it."""
        self._news.set()
        while True:
            await self._stepped.wait()
            if condition():
                return

    async def _every(self, period_s: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        while True:
            await asyncio.sleep(period_s)
            await work()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        async def or_restart() -> None:
            try:
                await coroutine
            except Exception:
                # A controller that starts afresh is of more use than one that has stopped in part.
                traceback.print_exc()
                os._exit(1)

        self._tasks.add(task := asyncio.create_task(or_restart()))
        task.add_done_callback(self._tasks.discard)
