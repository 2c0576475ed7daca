"""Tells the raylet where this process's threads and coroutines are, for `roost stack`.

It gives names and lines, and never a variable's value.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from roost import protocol as p
from roost.exceptions import RaySystemError
from roost.protocol.stack_merging import CallSite, merged
from roost.sdk.client.runtime import process

_MAX_COROUTINES = 10_000
_MAX_AWAITS = 1000
# The prefixes of the attributes of a coroutine, an async generator and a generator, each with the
# attribute that has what it waits for.
_AWAITABLES = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def answer(question: p.AskStacks) -> None:
    """Answer on a new thread, as the session's reader must never wait for a write."""
    # If no thread can start, the raylet reads the stacks from outside.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=_send, args=(question,), name="roost-stacks", daemon=True).start()


def _send(question: p.AskStacks) -> None:
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main_first = sorted(innermost, key=lambda id: id != threading.main_thread().ident)
    frames = {id: list(_outward(innermost[id]))[::-1] for id in main_first}
    threads = merged(
        (names.get(id, str(id)), list(map(_site, each)), False) for id, each in frames.items()
    )
    tasks = islice((task for each in frames.values() for task in _tasks_of(each)), _MAX_COROUTINES)
    coroutines = merged(
        (task.get_name(), sites, False) for task in tasks if (sites := _awaits(task.get_coro()))
    )
    with contextlib.suppress(RaySystemError):
        if session := process.session:
            session.send(p.OwnStacks(question.number, os.getpid(), threads, coroutines))


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _site(frame: FrameType) -> CallSite:
    return frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno or 0


def _tasks_of(frames: list[FrameType]) -> Iterator[Any]:
    """Yield the tasks of the asyncio loop that a thread with these frames runs, if it runs one."""
    # A process that has not imported asyncio has no loop.
    if (base := getattr(sys.modules.get("asyncio"), "BaseEventLoop", None)) is None:
        return
    for frame in frames:
        if frame.f_code is base.run_forever.__code__:
            yield from sys.modules["asyncio"].all_tasks(frame.f_locals["self"])


def _awaits(awaitable: Any) -> list[CallSite]:
    """Return the calls of a coroutine and of all that it awaits in turn, the outermost first."""
    sites = []
    for _ in range(_MAX_AWAITS):
        # `async for` waits on a wrapper that has no attribute for its generator.
        if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow"):
            awaitable = gc.get_referents(awaitable)[0]
        for frame_name, awaited_name in _AWAITABLES:
            if frame := getattr(awaitable, frame_name, None):
                sites.append(_site(frame))
                awaitable = getattr(awaitable, awaited_name, None)
                break
        else:
            break
    return sites
