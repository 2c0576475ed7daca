"""Internal. The actor that is one replica of a deployment."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, NoReturn

import roost
from roost._pickled import pickled_as
from roost.sdk.client import stored_pickles
from roost.serve import context
from roost.serve._gate import Gate
from roost.serve._http.answering import Answerer
from roost.serve._names import ReplicaName
from roost.serve._records import UNSETTLED, Admission, Kind, Profile, Request, Tuned, Tuning
from roost.serve._tracebacks import brief, hide_own_frames
from roost.serve._user_code import UserCode
from roost.util import get_current_placement_group, placement_group_table

# How long an accepted request keeps its place while its router does not say to begin.
_CONFIRM_S = 10.0


@pickled_as("ServeReplica")
class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        name: ReplicaName,
        target: Any,
        arguments: tuple[Any, Any],
        tuning: Tuning,
        resources: dict[str, float],
        first_check_s: float | None = None,
    ) -> None:
        """All of the start is in here, so that `roost why` says STARTING until it can serve."""
        place = context.ReplicaContext(*name.deployment, context.ReplicaID(name.id))
        context._current = place
        self._resources = resources
        self._gate = Gate(tuning.max_ongoing_requests)
        self._tuning = tuning
        self._tuning_turn = asyncio.Lock()
        self._tickets = itertools.count(1)
        self._unconfirmed: dict[int, asyncio.Future[None]] = {}
        self._ending: asyncio.Task[str] | None = None
        loop = asyncio.get_running_loop()
        # Raised on the actor's own loop, an exit ends the replica as it would any actor.
        user = self._user = UserCode(lambda request: loop.call_soon_threadsafe(_raise, request))
        try:
            await user.run(user.construct(target, *arguments))
            place.servable_object = user.target
            self._answerer = Answerer(user.target, user.call)
            await user.run(self._answerer.start())
            if tuning.user_config is not None:
                await self._reconfigure(tuning.user_config)
            # Not cancelled when it is late, as that would wait for a plain method's thread.
            checking = asyncio.create_task(_error_of(user.check_health()))
            if not (await asyncio.wait([checking], timeout=first_check_s))[0]:
                raise TimeoutError(f"check_health did not return in {first_check_s:g} s")
            if (failure := checking.result()) is not None:
                raise failure
        except SystemExit as error:
            # Otherwise only the process's exit code would be left as the cause.
            hide_own_frames(error)
            raise RuntimeError(brief(error)) from error
        except Exception as error:
            hide_own_frames(error)
            raise

    async def answer(
        self, request: Request, patience_s: float, /, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any]:
        """An Admission, and then the result or the items."""
        gate, user = self._gate, self._user
        if not await gate.enter(patience_s):
            yield Admission(False, gate.ongoing, draining=gate.closed)
            return
        ticket = next(self._tickets)
        confirmed = self._unconfirmed[ticket] = asyncio.get_running_loop().create_future()
        try:
            yield Admission(True, gate.ongoing, ticket=ticket)
            await asyncio.wait([confirmed], timeout=_CONFIRM_S)
            if not confirmed.done():
                return
            if request.kind is Kind.UNARY:
                yield await user.result_of(request.method, args, kwargs)
                return
            if request.kind is Kind.HTTP:
                items = self._answerer.answer(*args)
            else:
                items = user.items_of(request.method, args, kwargs)
            async with contextlib.aclosing(user.stream(items)) as streamed:
                async for item in streamed:
                    yield item
        except Exception as error:
            hide_own_frames(error)
            raise
        finally:
            self._unconfirmed.pop(ticket, None)
            gate.leave()

    async def begin(self, ticket: int) -> bool:
        """Lets an accepted request run. False if it has lost its place, and so will never run."""
        if confirmed := self._unconfirmed.pop(ticket, None):
            confirmed.set_result(None)
        return confirmed is not None

    async def profile(self) -> Profile:
        node_ids = [roost.get_runtime_context().get_node_id()]
        if group := get_current_placement_group():
            table = await asyncio.to_thread(placement_group_table, group)
            node_ids += table["bundles_to_node_id"].values()
        distinct = tuple(dict.fromkeys(node_ids))
        return Profile(self._tuning, distinct, self._resources, self._gate.closed)

    async def tune(self, tuning: Tuning, patience_s: float) -> Tuned:
        """Changes the config between requests, for which it waits up to `patience_s`."""
        async with self._tuning_turn:
            before = self._tuning
            if tuning.user_config is not None and tuning.user_config != before.user_config:
                self._tuning = UNSETTLED
                if not await self._gate.pause(patience_s):
                    self._settle(before)
                    return Tuned(before, busy=True)
                # One that raises may have done half of its work, so the gate then stays paused.
                if error := await _error_in(self._reconfigure(tuning.user_config)):
                    return Tuned(UNSETTLED, error)
            self._settle(tuning)
            return Tuned(tuning)

    async def check_health(self) -> str:
        """What the user's check raised, if it did."""
        return await _error_in(self._user.check_health())

    async def load_over(self, period_s: float) -> float:
        """The mean of its ongoing requests, from now until then."""
        began_s, before = time.monotonic(), self._gate.request_seconds()
        await asyncio.sleep(period_s)
        return (self._gate.request_seconds() - before) / (time.monotonic() - began_s)

    async def finish(self) -> None:
        """Takes no more requests, and returns when the last one has ended."""
        await self._gate.close(0)

    async def drain(self, linger_s: float) -> str:
        """Finishes its requests and cleans up: once, even if a new controller asks again.

        It returns what the cleaning up raised, if it did.
        """
        self._ending = self._ending or asyncio.create_task(_error_in(self._end(linger_s)))
        return await asyncio.shield(self._ending)

    async def _end(self, linger_s: float) -> None:
        await self._gate.close(linger_s)
        try:
            if self._answerer.has_lifespan:
                await self._user.run(self._answerer.stop())
        finally:
            await self._user.destroy()

    async def _reconfigure(self, user_config: bytes) -> None:
        await self._user.run(self._user.reconfigure(stored_pickles.loads(user_config)))

    def _settle(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._gate.resume(tuning.max_ongoing_requests)


def _raise(error: BaseException) -> NoReturn:
    raise error


async def _error_of(work: Awaitable[None]) -> BaseException | None:
    try:
        await work
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return error
    return None


async def _error_in(work: Awaitable[None]) -> str:
    """The error as text, so that the controller never unpickles or describes a user's object."""
    error = await _error_of(work)
    return "" if error is None else brief(error)
