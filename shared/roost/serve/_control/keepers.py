"""The controller's side of each replica's and each release's actor: all its calls to them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import roost
from roost.actor import ActorHandle
from roost.exceptions import (
    RayError,
    RaySystemError,
    RuntimeEnvSetupError,
)
from roost.sdk.client.printing import say
from roost.serve import _link
from roost.serve._control.autoscaling import sample_period_s
from roost.serve._control.state import Deployment, Fault, Release, Replica
from roost.serve._records import Profile, Tuned, Tuning
from roost.serve._release import Outcome
from roost.serve._settings import FAILED_CHECKS, Settings
from roost.util import placement_group_table, remove_placement_group
from roost.util.placement_group import PlacementGroup

T = TypeVar("T")

_FIRST_WHY_AFTER_S = 0.1
_WHY_EVERY_S = 0.5
# For one deployment.
_MOST_WHYS_PER_S = 100
# Without autoscaling, the call only stands ready to fail when the replica dies.
_IDLE_POLL_S = 2.0


class _Keeper:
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

    async def _explained(
        self, call: Awaitable[T], explain: Callable[[], Awaitable[None]], every_s: float
    ) -> T:
        """Asks why for as long as the call takes."""
        waiting, pause_s = asyncio.ensure_future(call), _FIRST_WHY_AFTER_S
        try:
            while not (await asyncio.wait([waiting], timeout=pause_s))[0]:
                with contextlib.suppress(RayError):
                    await explain()
                    self._changed()
                pause_s = every_s
            return waiting.result()
        finally:
            waiting.cancel()


class ReleaseKeeper(_Keeper):
    def __init__(
        self, release: Release, actor: ActorHandle[Any], changed: Callable[[], None]
    ) -> None:
        super().__init__(changed)
        self.release = release
        self.actor = actor
        if not release.failure:
            self._spawn(self._build())

    def record(self) -> None:
        async def tell(outcome: Outcome) -> None:
            with contextlib.suppress(RayError):
                await self.actor.record.remote(outcome)

        self._spawn(tell(Outcome(self.release.complete, self.release.failure)))

    async def retire(self) -> None:
        self._cancel_all()
        await persistently(roost.kill, self.actor)

    async def _build(self) -> None:
        release = self.release

        async def explain() -> None:
            release.reason = await self.actor.why.remote()

        try:
            release.ingress, release.plans = await self._explained(
                self.actor.plans.remote(), explain, _WHY_EVERY_S
            )
        except RayError as error:
            release.failure = str(getattr(error, "cause", error))
        # As when the plans do not unpickle here. Unreported, it would deploy for ever.
        except Exception as error:
            release.failure = f"the controller could not read its options: {error!r}"


class ReplicaKeeper(_Keeper):
    def __init__(
        self,
        deployment: Deployment,
        replica: Replica,
        creation: Awaitable[ActorHandle[Any]],
        changed: Callable[[], None],
    ) -> None:
        super().__init__(changed)
        self.replica = replica
        self.actor: ActorHandle[Any] | None = None
        self._deployment = deployment
        self._creation = asyncio.ensure_future(creation)
        self._begin(self._start)

    def tune(self, tuning: Tuning) -> None:
        self._begin(self._tune, tuning)

    def finish(self) -> None:
        self._begin(self._finish)

    def stop(self) -> None:
        self._cancel_all()
        self._spawn(self._stop())

    @property
    def _settings(self) -> Settings:
        return self._deployment.plan.settings if self._deployment.plan else Settings()

    def _begin(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        """An error of the cluster's in it is the replica's fault."""

        async def noting_faults() -> None:
            try:
                await work(*args)
            except RayError as error:
                final = isinstance(error, RuntimeEnvSetupError)
                self.replica.fault = self.replica.fault or Fault(str(error), final)

        self._spawn(noting_faults())

    async def _start(self) -> None:
        replica = self.replica
        actor = self.actor = await asyncio.shield(self._creation)

        async def explain() -> None:
            asked_s = time.monotonic()
            replica.reason, replica.reason_at_s = await asyncio.to_thread(roost.why, actor), asked_s

        every_s = max(_WHY_EVERY_S, len(self._deployment.replicas) / _MOST_WHYS_PER_S)
        profile: Profile = await self._explained(actor.profile.remote(), explain, every_s)
        replica.node_ids, replica.resources = profile.node_ids, profile.resources
        replica.tuning, replica.reason = profile.tuning, None
        if profile.draining:
            replica.fault = Fault("an earlier controller had begun to stop it")
            return
        self._begin(self._follow_load, actor)
        self._begin(self._check_health, actor)

    async def _follow_load(self, actor: ActorHandle[Any]) -> None:
        while True:
            config = self._settings.autoscaling_config
            period_s = sample_period_s(config) if config else _IDLE_POLL_S
            self.replica.load = await actor.load_over.remote(period_s)

    async def _check_health(self, actor: ActorHandle[Any]) -> None:
        failures, cause = 0, ""
        while failures < FAILED_CHECKS:
            began_s = time.monotonic()
            # In steps, since an update may shorten the period.
            while (left_s := began_s + self._settings.health_check_period_s - time.monotonic()) > 0:
                await asyncio.sleep(min(left_s, _IDLE_POLL_S))
            check, timeout_s = actor.check_health.remote(), self._settings.health_check_timeout_s
            try:
                cause = await asyncio.wait_for(check.as_future(), timeout_s)
            except TimeoutError:
                cause = f"no answer in {timeout_s:g} s"
                roost.cancel(check)
            failures = failures + 1 if cause else 0
        self.replica.fault = Fault(f"it failed {failures} health checks in a row: {cause}")

    async def _tune(self, tuning: Tuning) -> None:
        replica, actor = self.replica, await self._creation
        tuned: Tuned = await actor.tune.remote(tuning, self._settings.longest_pause_s)
        replica.tuning, replica.tuning_error = tuned.tuning, tuned.error
        replica.keeps_config = tuned.busy
        if not tuned.error:
            replica.tuning_to = None

    async def _finish(self) -> None:
        await (await self._creation).finish.remote()
        self.replica.finished = True

    async def _stop(self) -> None:
        if actor := await self._made_actor():
            if self.replica.tuning:
                await self._drain(actor)
            with contextlib.suppress(RayError):
                await persistently(roost.kill, actor)
        if self._deployment.has_had_groups:
            await persistently(remove_groups, self.replica.name.group.__eq__)
        self.replica.ended = True

    async def _made_actor(self) -> ActorHandle[Any] | None:
        with contextlib.suppress(RayError):
            return await self._creation
        # Its release may have been retired between making it and saying so.
        name = str(self.replica.name)
        namespace = (await persistently(_link.namespaces_by_name)).get(name)
        return None if namespace is None else await persistently(_link.find, name, namespace)

    async def _drain(self, actor: ActorHandle[Any]) -> None:
        timeout_s = self._settings.graceful_shutdown_timeout_s
        # Its cleaning up must still have time.
        linger_s = min(self._settings.graceful_shutdown_wait_loop_s, timeout_s / 2)
        # What it tells reaches the driver that started Serve, for as long as that runs.
        subject = f"a replica of {self._deployment.id}"
        try:
            if error := await asyncio.wait_for(actor.drain.remote(linger_s).as_future(), timeout_s):
                say(f"{subject} did not clean up: {error}")
        except TimeoutError:
            say(f"{subject} was still busy after {timeout_s:g} s")
        except RayError:
            # It has died.
            pass


def remove_groups(is_chosen: Callable[[str], object]) -> None:
    for key, row in placement_group_table().items():
        if row["state"] != "REMOVED" and is_chosen(row["name"]):
            remove_placement_group(PlacementGroup(roost.PlacementGroupID(key)))


async def persistently(function: Callable[..., T], *args: Any) -> T:
    """A blocking call to the GCS, however long that is away. Each try waits for two minutes."""
    while True:
        with contextlib.suppress(RaySystemError):
            return await asyncio.to_thread(function, *args)
        await asyncio.sleep(1)
