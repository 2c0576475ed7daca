"""Helps asyncio code to race tasks, to wait for an event with a timeout, and to back off."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator


async def first_to_end(*jobs: Awaitable[object]) -> None:
    """Run jobs concurrently until one returns or raises, and then cancel the rest.

    Unlike a TaskGroup, it raises that one error as it is.
    """
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> bool:
    """Wait for an event, and clear it. Return whether it was set in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    was_set = event.is_set()
    event.clear()
    return was_set


def backoff_delays(first_s: float = 0.02, longest_s: float = 0.5) -> Iterator[float]:
    """Yield how long to wait before each retry, doubling from `first_s` up to `longest_s`."""
    pause = first_s
    while True:
        yield pause
        pause = min(pause * 2, longest_s)
