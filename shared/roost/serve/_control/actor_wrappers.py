"""Makes the controller's calls to each release's and each replica's actor.

A wrapper runs background tasks for one actor, writes what they learn into the controller's state,
and wakes the controller. The decisions are left to `decide`.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import roost
from roost.actor import ActorHandle
from roost.core.model.states import GroupState
from roost.exceptions import (
    RayError,
    RaySystemError,
    RuntimeEnvSetupError,
)
from roost.sdk.api.actors import kill_unhealthy
from roost.sdk.client.printing import say
from roost.serve._common import discovery
from roost.serve._common.messages import LiveConfig, ReconfigureResult, ReplicaProfile
from roost.serve._control.autoscaling import sample_period_s
from roost.serve._control.state import (
    DeploymentReplica,
    DeploymentState,
    ReleaseState,
    ReplicaFault,
)
from roost.serve._deploying.release import ReleaseOutcome
from roost.serve._deploying.settings import HEALTH_FAILURE_THRESHOLD, DeploymentSettings
from roost.util import placement_group_table, remove_placement_group
from roost.util.placement_group import PlacementGroup

T = TypeVar("T")

_FIRST_WHY_AFTER_S = 0.1
_WHY_EVERY_S = 0.5
# The starting replicas of one deployment together ask why at most this often.
_MAX_WHYS_PER_S = 100
# Without autoscaling the load is still polled, because that call fails as soon as the replica dies.
_IDLE_POLL_S = 2.0
# Each change of a replica's models goes to all its routers, so they are read at most this often.
_MODELS_EVERY_S = 0.1
# A stopping replica closes its WebSockets this long before its graceful timeout, so that their
# handlers and its own clean-up can run.
_CLEAN_UP_S = 2.0


class _ActorWrapper:
    """The background tasks for one actor. `changed` is called whenever one has news or ends."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._tasks: set[asyncio.Task[Any]] = set()

    def _spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._changed())
        return task

    def _cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _await_explaining(
        self, call: Awaitable[T], explain: Callable[[], Awaitable[None]], every_s: float
    ) -> T:
        """Await `call`, and run `explain` every `every_s` for as long as it takes."""
        waiting, delay_s = asyncio.ensure_future(call), _FIRST_WHY_AFTER_S
        try:
            while True:
                await asyncio.wait([waiting], timeout=delay_s)
                if waiting.done():
                    return waiting.result()
                with contextlib.suppress(RayError):
                    await explain()
                    self._changed()
                delay_s = every_s
        finally:
            waiting.cancel()


class ReleaseWrapper(_ActorWrapper):
    """Fetches a release's specs, records its outcome in its actor, and kills that actor."""

    def __init__(
        self, release: ReleaseState, actor: ActorHandle[Any], changed: Callable[[], None]
    ) -> None:
        super().__init__(changed)
        self.release = release
        self.actor = actor
        if not release.failure:
            self._spawn(self._build())

    def record(self) -> None:
        async def send(outcome: ReleaseOutcome) -> None:
            with contextlib.suppress(RayError):
                await self.actor.record.remote(outcome)

        self._spawn(send(ReleaseOutcome(self.release.complete, self.release.failure)))

    async def retire(self) -> None:
        self._cancel_all()
        await call_with_retries(roost.kill, self.actor)

    async def _build(self) -> None:
        """Wait for the release to be built, and write its specs or its failure into the state."""
        release = self.release

        async def explain() -> None:
            release.reason = await self.actor.why.remote()

        try:
            release.ingress, release.specs = await self._await_explaining(
                self.actor.plans.remote(), explain, _WHY_EVERY_S
            )
        except RayError as error:
            release.failure = str(getattr(error, "cause", error))
        # The specs may fail to unpickle here. Left unreported, the release would deploy for ever.
        except Exception as error:
            release.failure = f"the controller could not read its options: {error!r}"


class ReplicaWrapper(_ActorWrapper):
    """Follows one replica from its creation to its end, polling its load, models and health."""

    def __init__(
        self,
        deployment: DeploymentState,
        replica: DeploymentReplica,
        creation: Awaitable[ActorHandle[Any]],
        changed: Callable[[], None],
    ) -> None:
        super().__init__(changed)
        self.replica = replica
        self.actor: ActorHandle[Any] | None = None
        self._deployment = deployment
        self._creation = asyncio.ensure_future(creation)
        self._spawn_noting_faults(self._start)

    def reconfigure(self, live_config: LiveConfig) -> None:
        self._spawn_noting_faults(self._reconfigure, live_config)

    def finish(self) -> None:
        self._spawn_noting_faults(self._finish)

    def stop(self) -> None:
        self._cancel_all()
        self._spawn(self._stop())

    @property
    def _settings(self) -> DeploymentSettings:
        return self._deployment.spec.settings if self._deployment.spec else DeploymentSettings()

    def _spawn_noting_faults(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Run `work` in the background, and record a RayError from it as the replica's fault."""

        async def noting_faults() -> None:
            try:
                await work(*args)
            except RayError as error:
                final = isinstance(error, RuntimeEnvSetupError)
                self.replica.fault = self.replica.fault or ReplicaFault(str(error), final)

        self._spawn(noting_faults())

    async def _start(self) -> None:
        """Wait until the replica is up, noting why it waits, and then begin to poll it."""
        replica = self.replica
        actor = self.actor = await asyncio.shield(self._creation)

        async def explain() -> None:
            asked_s = time.monotonic()
            replica.reason = await asyncio.to_thread(roost.why, actor)
            replica.reason_at_s = asked_s

        every_s = max(_WHY_EVERY_S, len(self._deployment.replicas) / _MAX_WHYS_PER_S)
        profile: ReplicaProfile = await self._await_explaining(
            actor.profile.remote(), explain, every_s
        )
        replica.node_ids, replica.resources = profile.node_ids, profile.resources
        replica.live_config, replica.reason = profile.live_config, None
        if profile.draining:
            replica.fault = ReplicaFault("an earlier controller had begun to stop it")
            return
        self._spawn_noting_faults(self._poll_load, actor)
        self._spawn_noting_faults(self._poll_models, actor)
        self._spawn_noting_faults(self._check_health, actor)

    async def _poll_load(self, actor: ActorHandle[Any]) -> None:
        while True:
            config = self._settings.autoscaling_config
            period_s = sample_period_s(config) if config else _IDLE_POLL_S
            self.replica.load = await _polled(actor.load_over.remote(period_s))

    async def _poll_models(self, actor: ActorHandle[Any]) -> None:
        while True:
            self.replica.models = await _polled(actor.models_after.remote(self.replica.models))
            self._changed()
            await asyncio.sleep(_MODELS_EVERY_S)

    async def _check_health(self, actor: ActorHandle[Any]) -> None:
        """Check the replica's health, and record a fault once too many checks fail in a row."""
        failures, cause = 0, ""
        while failures < HEALTH_FAILURE_THRESHOLD:
            began_s = time.monotonic()
            # The sleep is in short steps, since an update may shorten the period.
            while (left_s := began_s + self._settings.health_check_period_s - time.monotonic()) > 0:
                await asyncio.sleep(min(left_s, _IDLE_POLL_S))
            check, timeout_s = actor.check_health.remote(), self._settings.health_check_timeout_s
            try:
                cause = await asyncio.wait_for(check.as_future(), timeout_s)
            except TimeoutError:
                cause = f"no answer in {timeout_s:g} s"
                roost.cancel(check)
            failures = failures + 1 if cause else 0
        text = f"it failed {failures} health checks in a row: {cause}"
        self.replica.fault = ReplicaFault(text, unhealthy=True)

    async def _reconfigure(self, live_config: LiveConfig) -> None:
        replica, actor = self.replica, await self._creation
        result: ReconfigureResult = await actor.tune.remote(
            live_config, self._settings.pause_timeout_s
        )
        replica.live_config, replica.reconfigure_error = result.live_config, result.error
        replica.pause_timed_out = result.pause_timed_out
        if not result.error:
            replica.pending_config = None

    async def _finish(self) -> None:
        await (await self._creation).finish.remote()
        self.replica.finished = True

    async def _stop(self) -> None:
        """Drain the replica if it has come up, and remove its actor and its placement group."""
        if actor := await self._created_actor():
            if self.replica.live_config:
                await self._drain(actor)
            with contextlib.suppress(RayError):
                if (fault := self.replica.fault) and fault.unhealthy:
                    await call_with_retries(kill_unhealthy, actor, fault.text)
                else:
                    await call_with_retries(roost.kill, actor)
        if self._deployment.may_have_groups:
            await call_with_retries(remove_groups, lambda name: name == self.replica.name.group)
        self.replica.ended = True

    async def _created_actor(self) -> ActorHandle[Any] | None:
        """Return the replica's actor, or None if it was never created."""
        with contextlib.suppress(RayError):
            return await self._creation
        # The release may have been retired after it created the actor and before it answered.
        name = str(self.replica.name)
        namespace = (await call_with_retries(discovery.namespaces_by_name)).get(name)
        if namespace is None:
            return None
        return await call_with_retries(discovery.find_actor, name, namespace)

    async def _drain(self, actor: ActorHandle[Any]) -> None:
        """Let the replica finish its requests and clean up, within its graceful timeout."""
        timeout_s = self._settings.graceful_shutdown_timeout_s
        # The wait is capped, so that the replica has time left to clean up.
        linger_s = min(self._settings.graceful_shutdown_wait_loop_s, timeout_s / 2)
        websockets_s = max(timeout_s - _CLEAN_UP_S, timeout_s / 2)
        # What the controller says reaches the driver that started Serve, while that one runs.
        subject = f"a replica of {self._deployment.id}"
        try:
            draining = actor.drain.remote(linger_s, websockets_s).as_future()
            if error := await asyncio.wait_for(draining, timeout_s):
                say(f"{subject} did not clean up: {error}")
        except TimeoutError:
            say(f"{subject} was still busy after {timeout_s:g} s")
        except RayError:
            # The replica has died, so there is nothing to drain.
            pass


async def _polled(call: roost.ObjectRef[T]) -> T:
    """Await a poll, and cancel it if that ends. Left open, it would be recorded as a failed task
    when its replica stops.
    """
    try:
        return await call
    except asyncio.CancelledError:
        with contextlib.suppress(RayError):
            roost.cancel(call)
        raise


def remove_groups(is_chosen: Callable[[str], object]) -> None:
    """Remove each placement group in the cluster whose name `is_chosen`. This blocks."""
    for key, row in placement_group_table().items():
        if row["state"] != GroupState.REMOVED and is_chosen(row["name"]):
            remove_placement_group(PlacementGroup(roost.PlacementGroupID(key)))


async def call_with_retries(function: Callable[..., T], *args: Any) -> T:
    """Make a blocking call to the GCS in a thread, retrying for as long as the GCS is away.

    Each attempt itself waits for two minutes.
    """
    while True:
        with contextlib.suppress(RaySystemError):
            return await asyncio.to_thread(function, *args)
        await asyncio.sleep(1)
