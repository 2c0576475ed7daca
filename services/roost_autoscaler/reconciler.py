"""Keep the provider in step with the log, and report what it does that the log did not ask for."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn, TypeVar

import structlog

from roost.bus.service import wait_for_event
from roost.core.nodes import InstanceState
from roost.core.scaling.reconcile import Sighting, Step, reconcile
from roost.core.state import State
from roost.internal.reports_pb2 import AutoscalerReport, Observation
from roost_autoscaler.providers.interface import Provider, ProviderError

CALL_TIMEOUT_S = 120.0
MAX_CALLS_AT_ONCE = 16
RETRY_TERMINATE_S = 5.0

T = TypeVar("T")

log = structlog.get_logger()


class _Failure(NamedTuple):
    step: Step
    error: str
    at_s: float


class Reconciler:
    """Each call to the provider runs by itself, so that one bad instance holds up no other.

    `catch_up` says whether the state now has all that the log had when it was called.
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

    def wake(self) -> None:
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
        # The list may or may not show a call that is under way now, so those sit this round out.
        busy = set(self._calls)
        logged = {id: each.state for id, each in self._state.instances.live.items()}
        try:
            listed = await _guarded(self._provider.instances())
        except ProviderError as error:
            log.warning("cannot list instances", error=str(error))
            return _without_a_list(logged, f"cannot list instances: {error}")
        steps = reconcile(logged, listed)
        self._failures = {id: f for id, f in self._failures.items() if steps.get(id) is f.step}
        found = (self._take(id, step, listed) for id, step in steps.items() if id not in busy)
        return [observation for observation in found if observation]

    def _take(self, id: str, step: Step, listed: dict[str, Sighting]) -> Observation | None:
        if step is Step.REPORT_GONE:
            return Observation(instance_id=id, gone=True)
        if step is Step.REPORT_FAILED:
            return Observation(instance_id=id, failed=listed[id].detail or "it exited")
        failure = self._failures.get(id)
        if failure and step is Step.LAUNCH:
            # Another try is the planner's to decide, after a back-off.
            return Observation(instance_id=id, failed=failure.error)
        if failure and time.monotonic() < failure.at_s + RETRY_TERMINATE_S:
            return Observation(instance_id=id, stop_failed=failure.error)
        self._calls[id] = asyncio.create_task(self._call(id, step))
        return None

    async def _call(self, id: str, step: Step) -> None:
        try:
            async with self._slots:
                # To a state that lags, what a second autoscaler has launched looks like an orphan,
                # and what it has ended looks like a launch to make.
                if not await self._catch_up():
                    return
                instance = self._state.instances.live.get(id)
                state = instance.state if instance else InstanceState.ENDED
                if instance and step is Step.LAUNCH and state is InstanceState.LAUNCHING:
                    await _guarded(self._provider.launch(id, instance.node_type))
                    log.info("launched", instance=id)
                elif state in (InstanceState.STOPPING, InstanceState.ENDED):
                    await _guarded(self._provider.terminate(id))
                    log.info("terminated", instance=id)
                    self.wake()
        except ProviderError as error:
            log.warning(f"cannot {step.name.lower()}", instance=id, error=str(error))
            self._failures[id] = _Failure(step, str(error), time.monotonic())
            self.wake()
        finally:
            del self._calls[id]


async def _guarded(call: Awaitable[T]) -> T:
    """A provider's library can raise anything, or hang."""
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            return await call
    except ProviderError:
        raise
    except TimeoutError:
        raise ProviderError(f"the provider did not answer in {CALL_TIMEOUT_S:.0f} s") from None
    except Exception as error:
        log.exception("the provider raised an unexpected error")
        raise ProviderError(f"{type(error).__name__}: {error}") from None


def _without_a_list(logged: dict[str, InstanceState], error: str) -> list[Observation]:
    """Nothing can be launched or seen to end, and whatever waits for that should say why."""
    return [
        Observation(instance_id=id, failed=error)
        if state is InstanceState.LAUNCHING
        else Observation(instance_id=id, stop_failed=error)
        for id, state in logged.items()
        if state is not InstanceState.RUNNING
    ]
