"""Runs a service as a process: it sets up logging, handles signals and sets the exit status.

The GCS, the raylet, the autoscaler and the dashboard each call `run_service` from their `main`.
"""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from roost.core.model.errors import InvalidInput
from roost.core.model.escapes import escaped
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
