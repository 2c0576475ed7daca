"""One recent answer for every viewer, so that the leader's load does not grow with their number."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Generic, TypeVar

from roost_dashboard.errors import HttpError

ANSWER_TIMEOUT_S = 4.0
_SHORTEST_KEPT_S = 0.5
_LONGEST_KEPT_S = 3.0
# An answer is kept for this many times what it took, so a large cluster is asked less often.
_KEPT_PER_TAKEN = 3

Answer = TypeVar("Answer")


class SharedCache(Generic[Answer]):
    """`ask` raises `HttpError`, which is shared as an answer is."""

    def __init__(self, ask: Callable[[], Awaitable[Answer]]) -> None:
        self._ask = ask
        self._asking: asyncio.Task[Answer | HttpError] | None = None
        self._kept_until_s = 0.0

    async def get(self) -> Answer:
        if self._asking is None or (self._asking.done() and time.monotonic() > self._kept_until_s):
            self._asking = asyncio.create_task(self._refresh())
        asking = self._asking
        # The question stays open when a viewer gives up: a slow answer serves the next one.
        if not (await asyncio.wait([asking], timeout=ANSWER_TIMEOUT_S))[0]:
            message = f"the cluster has not answered for {ANSWER_TIMEOUT_S:g} s"
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        if isinstance(answer := asking.result(), HttpError):
            raise HttpError(answer.status, str(answer))
        return answer

    async def _refresh(self) -> Answer | HttpError:
        started_s, kept_s = time.monotonic(), _SHORTEST_KEPT_S
        try:
            answer = await self._ask()
            taken_s = time.monotonic() - started_s
            kept_s = min(max(kept_s, _KEPT_PER_TAKEN * taken_s), _LONGEST_KEPT_S)
            return answer
        except HttpError as error:
            return error
        finally:
            self._kept_until_s = time.monotonic() + kept_s
