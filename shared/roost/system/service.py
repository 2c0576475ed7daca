"""What the three services share as processes: logging, signals, and how they fail."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from roost.core.model.errors import InvalidInput
from roost.core.model.escapes import escaped
from roost.system.clock import cluster_clock
from roost.system.errors import ClusterError
from roost.system.log_setup import configure_logging

# Queued tasks and the state's records are in no cycle, so frequent collections only cost time.
# A pass over the young objects is kept short, and one over the whole heap very rare.
_GC_THRESHOLDS = (20_000, 1, 2500)


def run_service(role: str, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `main` until it returns. SIGTERM and Ctrl-C cancel it, so its `finally` blocks run."""

    async def until_signal() -> None:
        task = asyncio.ensure_future(main())

        def stop() -> None:
            # A second signal must not cut the clean-up short.
            if not task.cancelling():
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        configure_logging(role)
        asyncio.run(until_signal())
    except (ClusterError, InvalidInput) as error:
        print(f"error: {escaped(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput) else 1)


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


def now_us() -> int:
    """Return the cluster's steady time, fine enough to tell which of two submissions came first."""
    return cluster_clock.now_us()


def pauses(first_s: float = 0.02, longest_s: float = 0.5) -> Iterator[float]:
    """Yield how long to wait before each retry, doubling from `first_s` up to `longest_s`."""
    pause = first_s
    while True:
        yield pause
        pause = min(pause * 2, longest_s)
