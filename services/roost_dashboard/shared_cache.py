"""Shares one recent answer among all viewers, so more viewers add no load to the GCS leader."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Generic, TypeVar

from roost_dashboard.errors import HttpError

ANSWER_TIMEOUT_S = 4.0
_MIN_LIFETIME_S = 0.5
_MAX_LIFETIME_S = 3.0
# An answer is kept for this many times what it took, so a large cluster is asked less often.
_LIFETIME_PER_ANSWER_TIME = 3

T = TypeVar("T")


class SharedCache(Generic[T]):
    """The latest result of `ask`, which is called again only once that has expired.

    An `HttpError` from `ask` is cached and shared, just as an answer is.
    """

    def __init__(self, ask: Callable[[], Awaitable[T]]) -> None:
        self._ask = ask
        self._asking: asyncio.Task[T | HttpError] | None = None
        self._expires_s = 0.0

    async def get(self) -> T:
        """Return the cached answer, or wait for a new one. Raises `HttpError`."""
        if self._asking is None or (self._asking.done() and time.monotonic() > self._expires_s):
            self._asking = asyncio.create_task(self._refresh())
        asking = self._asking
        # The call goes on when a viewer gives up, so that a slow answer serves the next viewer.
        done, _ = await asyncio.wait([asking], timeout=ANSWER_TIMEOUT_S)
        if not done:
            message = f"the cluster has not answered for {ANSWER_TIMEOUT_S:g} s"
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        if isinstance(answer := asking.result(), HttpError):
            raise HttpError(answer.status, str(answer))
        return answer

    async def _refresh(self) -> T | HttpError:
        started_s, lifetime_s = time.monotonic(), _MIN_LIFETIME_S
        try:
            answer = await self._ask()
            taken_s = time.monotonic() - started_s
            lifetime_s = min(max(lifetime_s, _LIFETIME_PER_ANSWER_TIME * taken_s), _MAX_LIFETIME_S)
            return answer
        except HttpError as error:
            return error
        finally:
            self._expires_s = time.monotonic() + lifetime_s
