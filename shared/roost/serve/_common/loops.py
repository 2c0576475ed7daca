"""Runs an event loop in a background thread, for a process's routers or a replica's user code."""

import asyncio
import contextlib
import threading
from collections.abc import Callable


def start_loop(
    name: str, on_exit: Callable[[SystemExit], object] = lambda request: None
) -> asyncio.AbstractEventLoop:
    """Start a loop that runs for as long as the process does.

    Asyncio stops a loop when a task raises SystemExit or KeyboardInterrupt, which would leave all
    its other tasks waiting. This one carries on, after it has passed a SystemExit to `on_exit`.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        asyncio.set_event_loop(loop)
        while True:
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    loop.run_forever()
            except SystemExit as request:
                on_exit(request)

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop
