"""Makes a cloud library's blocking calls in threads, with bounded retries."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind

Json = dict[str, Any]
T = TypeVar("T")

FIRST_PAUSE_S = 0.5
MAX_PAUSE_S = 10.0
# The least time between two lists of machines, however often the log wakes the autoscaler.
LIST_GAP_S = 1.0
MAX_PAGES = 1000

_TRIES = {ErrorKind.THROTTLED: 8, ErrorKind.NOT_READY: 8, ErrorKind.UNANSWERED: 3}
# While other calls get through, a throttled call is only waiting its turn. Its count of tries is
# capped at this, so that it neither fails nor pauses so long that newer calls keep overtaking it.
_TRIES_WHILE_OTHERS_PASS = 2
_THREADS = 8


class CloudCalls:
    """The threads that call one cloud, and the rules for calling again."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="cloud")
        # How many calls got past throttling, by action, as each action has a rate of its own.
        self._unthrottled: Counter[str] = Counter()

    async def call(self, action: str, send: Callable[[], T], *, retry: bool = True) -> T:
        """Return the result of `send`, which raises `CloudError` and must be safe to repeat."""
        tries: Counter[ErrorKind] = Counter()
        unthrottled = self._unthrottled[action]
        while True:
            try:
                return await self._call_once(action, send)
            except CloudError as error:
                tries[error.kind] += 1
                if not retry or tries[error.kind] >= _TRIES.get(error.kind, 1):
                    raise
                pause_s = min(FIRST_PAUSE_S * 2 ** (tries[error.kind] - 1), MAX_PAUSE_S)
            if unthrottled != self._unthrottled[action]:
                unthrottled = self._unthrottled[action]
                tries[ErrorKind.THROTTLED] = min(
                    tries[ErrorKind.THROTTLED], _TRIES_WHILE_OTHERS_PASS
                )
            await asyncio.sleep(random.uniform(pause_s / 2, pause_s))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call_once(self, action: str, send: Callable[[], T]) -> T:
        try:
            answer = await asyncio.get_running_loop().run_in_executor(self._threads, send)
        except CloudError as error:
            if error.kind is ErrorKind.NO_CAPACITY:
                self._unthrottled[action] += 1
            raise
        self._unthrottled[action] += 1
        return answer
