"""Makes the provider's instances match the log, and reports what the log did not ask for.

In each round it lists the instances, compares them with the state, and launches or terminates. It
only reads the state: failures, delays and evictions go to the GCS as observations.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

import structlog

from roost.core.autoscale.reconcile import Presence, Sighting, Step, reconcile
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import from_provider
from roost.core.model.states import InstanceState
from roost.core.state.cluster import State
from roost.core.state.nodes import Instance
from roost.internal.causes_pb2 import Cause
from roost.internal.reports_pb2 import AutoscalerReport, Observation
from roost.system.clock import cluster_clock
from roost.system.concurrency import wait_for_event
from roost_autoscaler.guard import MAX_CALLS_AT_ONCE, cause_of_error, guarded
from roost_autoscaler.providers.interface import LaunchRequest, Provider, ProviderError

RETRY_TERMINATE_S = 5.0
RETRY_RESERVE_S = 5.0
# `reserve` is repeated this often, in case someone has deleted or edited the provider's objects.
RESERVE_AGAIN_S = 60.0

log = structlog.get_logger()


class _Failure(NamedTuple):
    """An instance's last failed call, which is kept while the same step is still due."""

    step: Step
    cause: Cause
    at_s: float


class _TerminateRequest(NamedTuple):
    """When an instance was last asked to terminate, and how it was listed then."""

    presence: Presence
    at_s: float


class Reconciler:
    """Drives one provider. Each call is a task of its own, so a slow one delays no other.

    `catch_up` waits for the state to have all that the log has, and returns whether it does.
    """

    def __init__(
        self,
        state: State,
        provider: Provider,
        send: Callable[[AutoscalerReport], Awaitable[None]],
        catch_up: Callable[[], Awaitable[bool]],
    ) -> None:
        self._catch_up = catch_up
        self._state, self._provider, self._send = state, provider, send
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, _Failure] = {}
        self._slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        self._due = asyncio.Event()
        self._reserve_at_s = 0.0
        self._reserve_failure: Cause | None = None
        # Instances that the last list had, and those launched since.
        self._known: set[str] = set()
        self._terminate_requests: dict[str, _TerminateRequest] = {}

    def wake(self) -> None:
        """Start the next round now, without waiting for the provider's `poll_s`."""
        self._due.set()

    async def run(self) -> NoReturn:
        try:
            while True:
                if observations := await self._round():
                    await self._send(AutoscalerReport(observations=observations))
                await wait_for_event(self._due, self._provider.poll_s)
        finally:
            for call in list(self._calls.values()):
                call.cancel()

    async def _round(self) -> list[Observation]:
        """List the instances, start the calls that are due, and return what to report."""
        await self._reserve()
        # The list may or may not show the effect of a call that is under way, so instances that
        # have one are skipped in this round.
        busy = set(self._calls)
        logged = {id: each.state for id, each in self._state.instances.live.items()}
        try:
            listed = await guarded(self._provider.instances())
        except ProviderError as error:
            log.warning("cannot list instances", error=str(error))
            cause = Cause(code=Cause.CANNOT_LIST, behind=cause_of_error(error))
            return self._observations_without_list(busy, cause)
        self._known = set(listed) | (self._known & busy)
        steps = reconcile(logged, listed)
        self._terminate_requests = {
            id: asked for id, asked in self._terminate_requests.items() if id in steps
        }
        self._failures = {
            id: failure for id, failure in self._failures.items() if steps.get(id) is failure.step
        }
        observations = [
            Observation(instance_id=id, evicted=seen.cause or Cause())
            for id, seen in listed.items()
            if seen.evicted and id in logged
        ]
        for id, step in steps.items():
            if id not in busy and (observation := self._take_step(id, step, listed)):
                observations.append(observation)
        delays = {id: seen.cause for id, seen in listed.items() if seen.presence is Presence.UP}
        return observations + self._changed_delays(delays)

    async def _reserve(self) -> None:
        """Give the provider the current spec and call its `reserve`, if that is due."""
        if self._provider.spec is self._state.spec and time.monotonic() < self._reserve_at_s:
            return
        self._provider.spec = self._state.spec
        try:
            await guarded(self._provider.reserve())
            failure = None
        except ProviderError as error:
            failure = cause_of_error(error)
            if failure != self._reserve_failure:
                log.warning("cannot reserve", error=str(error))
        self._reserve_failure = failure
        self._reserve_at_s = time.monotonic() + (RETRY_RESERVE_S if failure else RESERVE_AGAIN_S)

    def _changed_delays(self, delays: dict[str, Cause | None]) -> list[Observation]:
        """Return an observation for each launch whose delay is not the one that is logged."""
        changes = []
        for id, instance in self._state.instances.live.items():
            if instance.state is InstanceState.LAUNCHING and id in delays:
                delay = delays[id] or Cause()
                if from_provider(delay) != instance.cause:
                    changes.append(Observation(instance_id=id, delayed=delay))
        return changes

    def _observations_without_list(self, busy: set[str], cause: Cause) -> list[Observation]:
        """Return what to report when the provider cannot list its instances.

        Nothing can be launched or seen to end, and whatever waits for that should say why. An
        instance that is on its way needs no list in order to join, so it is only reported as
        delayed.
        """
        on_its_way = self._known | busy
        found = self._changed_delays(dict.fromkeys(on_its_way, cause))
        for id, each in self._state.instances.live.items():
            if each.state is InstanceState.STOPPING:
                found.append(Observation(instance_id=id, stop_failed=cause))
            elif each.state is InstanceState.LAUNCHING and id not in on_its_way:
                found.append(Observation(instance_id=id, failed=cause))
        return found

    def _take_step(self, id: str, step: Step, listed: dict[str, Sighting]) -> Observation | None:
        """Start an instance's launch or termination, or return what to report about it instead."""
        if step is Step.REPORT_GONE:
            return None if self._may_be_listed_late(id) else Observation(instance_id=id, gone=True)
        if step is Step.REPORT_FAILED:
            cause = listed[id].cause or Cause(code=Cause.INSTANCE_EXITED)
            return Observation(instance_id=id, failed=cause)
        failure = self._failures.get(id)
        if failure and step is Step.LAUNCH:
            # The planner decides whether to try again, after a back-off.
            return Observation(instance_id=id, failed=failure.cause)
        if failure and time.monotonic() < failure.at_s + RETRY_TERMINATE_S:
            return Observation(instance_id=id, stop_failed=failure.cause)
        if step is Step.TERMINATE and self._should_wait_to_terminate(id, listed[id].presence):
            return None
        self._calls[id] = asyncio.create_task(self._call(id, step))
        return None

    def _may_be_listed_late(self, id: str) -> bool:
        """True if a running instance is so new that the provider's list may just lag.

        Its node has joined, which is better evidence. If it really is gone, its reports will stop.
        """
        instance = self._state.instances.live.get(id)
        if instance is None or instance.state is not InstanceState.RUNNING:
            return False
        return 0 <= cluster_clock.now_ms() - instance.launched_ms < 1000 * self._provider.list_lag_s

    def _should_wait_to_terminate(self, id: str, presence: Presence) -> bool:
        """True if the instance was asked to terminate a moment ago, and looks the same since.

        Otherwise this records a new request, which the caller must make.
        """
        asked, now_s = self._terminate_requests.get(id), time.monotonic()
        if asked and asked.presence is presence and now_s < asked.at_s + RETRY_TERMINATE_S:
            return True
        self._terminate_requests[id] = _TerminateRequest(presence, now_s)
        return False

    async def _call(self, id: str, step: Step) -> None:
        """Launch or terminate an instance, if an up-to-date state still calls for it."""
        try:
            async with self._slots:
                # With a state that lags, an instance that a second autoscaler has launched looks
                # like an orphan, and one that it has terminated looks like a launch still to make.
                if not await self._catch_up():
                    self._terminate_requests.pop(id, None)
                    return
                instance = self._state.instances.live.get(id)
                state = instance.state if instance else InstanceState.ENDED
                if instance and step is Step.LAUNCH and state is InstanceState.LAUNCHING:
                    await self._launch(instance)
                elif state in (InstanceState.STOPPING, InstanceState.ENDED):
                    await guarded(self._provider.terminate(id))
                    log.info("terminated", instance=id)
                    self.wake()
        except ProviderError as error:
            log.warning(f"cannot {step.name.lower()}", instance=id, error=str(error))
            self._failures[id] = _Failure(step, cause_of_error(error), time.monotonic())
            self.wake()
        finally:
            del self._calls[id]

    async def _launch(self, instance: Instance) -> None:
        """Launch an instance, or fail its launch if the provider's last `reserve` failed."""
        if cause := self._reserve_failure:
            log.warning("cannot launch", instance=instance.id, error=cause_words(cause))
            self._failures[instance.id] = _Failure(Step.LAUNCH, cause, time.monotonic())
            self.wake()
            return
        index = self._state.replica(instance.replica_id).index(instance)
        launch = LaunchRequest(
            instance.id, instance.node_type, instance.replica_id, index, instance.launched_ms
        )
        await guarded(self._provider.launch(launch))
        self._known.add(instance.id)
        log.info("launched", instance=instance.id)
