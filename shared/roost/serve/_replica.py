"""Internal. The actor that is one replica of a deployment."""

import asyncio
import contextlib
import pickle
import time
from collections.abc import AsyncGenerator
from typing import Any

import roost
from roost.serve import context
from roost.serve._gate import Gate
from roost.serve._http.answering import Answerer
from roost.serve._names import ReplicaName
from roost.serve._records import Admission, Kind, Profile, Request, Tuning
from roost.serve._tracebacks import hide_own_frames
from roost.serve._user_code import UserCode
from roost.util import get_current_placement_group, placement_group_table


class Replica:
    async def __init__(  # type: ignore[misc]
        self,
        name: ReplicaName,
        target: Any,
        arguments: tuple[Any, Any],
        tuning: Tuning,
        resources: dict[str, float],
    ) -> None:
        """All of the start is in here, so that `roost why` says STARTING until it can serve."""
        place = context.ReplicaContext(*name.deployment, context.ReplicaID(name.id))
        context._current = place
        self._resources = resources
        self._gate = Gate(tuning.max_ongoing_requests)
        self._tuning = tuning._replace(user_config=None)
        self._tuning_turn = asyncio.Lock()
        self._ending: asyncio.Task[None] | None = None
        user = self._user = UserCode()
        try:
            await user.run(user.construct(target, *arguments))
            place.servable_object = user.target
            self._answerer = Answerer(user.target, user.call)
            await user.run(self._answerer.start())
            await self.tune(tuning)
            await self.check_health()
        except SystemExit as error:
            # Otherwise only the process's exit code would be left as the cause.
            hide_own_frames(error)
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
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
        try:
            yield Admission(True, gate.ongoing)
            if request.kind is Kind.UNARY:
                yield await user.run(user.result_of(request.method, args, kwargs))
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
            gate.leave()

    async def profile(self) -> Profile:
        node_ids = [roost.get_runtime_context().get_node_id()]
        if group := get_current_placement_group():
            table = await asyncio.to_thread(placement_group_table, group)
            node_ids += table["bundles_to_node_id"].values()
        distinct = tuple(dict.fromkeys(node_ids))
        return Profile(self._tuning, distinct, self._resources, self._gate.closed)

    async def tune(self, tuning: Tuning) -> None:
        async with self._tuning_turn:
            config, known = tuning.user_config, self._tuning.user_config
            # A reconfigure that raises may have done half of its work.
            self._tuning = self._tuning._replace(user_config=None)
            if config is not None and config != known:
                await self._user.run(self._user.reconfigure(pickle.loads(config)))
            self._gate.resize(tuning.max_ongoing_requests)
            self._tuning = tuning

    async def check_health(self) -> None:
        if self._user.checks_health:
            await self._user.run(self._user.check_health())

    async def load_over(self, period_s: float) -> float:
        """The mean of its ongoing requests, from now until then."""
        began_s, before = time.monotonic(), self._gate.request_seconds()
        await asyncio.sleep(period_s)
        return (self._gate.request_seconds() - before) / (time.monotonic() - began_s)

    async def drain(self, linger_s: float) -> None:
        """Finishes its requests and cleans up: once, even if a new controller asks again."""
        self._ending = self._ending or asyncio.create_task(self._end(linger_s))
        await asyncio.shield(self._ending)

    async def _end(self, linger_s: float) -> None:
        await self._gate.close(linger_s)
        try:
            await self._user.run(self._answerer.stop())
        finally:
            await self._user.run(self._user.destroy())
