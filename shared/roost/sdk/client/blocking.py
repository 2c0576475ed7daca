"""Blocks a thread until objects are ready, for `get`, `wait` and generators.

A worker that waits tells its raylet two things. It is blocked, so its CPU can go to other work. If
nothing but those objects can ever wake it, it is also stalled, which is how deadlocks are found.
"""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator

from roost import protocol as p
from roost.sdk.client import runtime
from roost.sdk.client.session import Session
from roost.sdk.client.waiters import WaitCondition, Waiter

LONGEST_WAIT_S = 10**9
# The name, or the start of the name, of each thread that runs a threaded or async actor's calls.
CALL_THREADS = "roost-actor"
# A wait that is over by then is not worth lending a CPU for.
_LEND_AFTER_S = 0.002
_CHECK_STALL_EVERY_S = 1.0
_ROOST_THREAD_PREFIX = "roost-"

# A waiter puts an item in it to end the wait.
Woken = queue.SimpleQueue[bool]

_reporting = threading.Lock()
# Another thread may have the lock at a fork.
os.register_at_fork(after_in_child=_reporting._at_fork_reinit)  # type: ignore[attr-defined]


def block(
    session: Session,
    ids: list[p.ObjectId],
    condition: WaitCondition,
    timeout_s: float | None,
    lend_cpu: bool,
) -> None:
    """Wait until the condition is met or the time is up. The ids must be distinct.

    With `lend_cpu`, a task's CPU may go to other work meanwhile. Raises RaySystemError if the
    session ends first.
    """
    began = time.monotonic()
    woken = Woken()
    waiter = Waiter(condition, lambda: woken.put(True))
    left_s = LONGEST_WAIT_S if timeout_s is None else timeout_s
    try:
        asked = session.watch(ids, waiter)
        if _is_woken(woken, min(left_s, _LEND_AFTER_S) if lend_cpu else left_s):
            return
        if lend_cpu and left_s > _LEND_AFTER_S:
            with lending_cpu(session):
                if timeout_s is None and runtime.process.is_worker:
                    _wait_untimed(session, ids, waiter, woken)
                    return
                if _is_woken(woken, max(0, began + left_s - time.monotonic())):
                    return
        if asked:
            # A round trip brings in what the home has already, so that counts as ready however
            # short the timeout is.
            session.catch_up()
    finally:
        session.unwatch(waiter)
        if waiter.missing:
            session.check_open()


@contextlib.contextmanager
def lending_cpu(session: Session) -> Iterator[None]:
    """Let the raylet give this task's CPU to other work within the block. An actor keeps its."""
    if not runtime.process.is_worker or runtime.process.actor:
        yield
        return
    try:
        _report_blocked(session, runtime.process.blocked_threads.add)
        yield
    finally:
        _report_blocked(session, runtime.process.blocked_threads.discard)


def _report_blocked(session: Session, change: Callable[[int], None]) -> None:
    """Add this thread to the blocked ones or remove it, and send whether any is blocked.

    They are a set, as a count would stay wrong once `cancel` had interrupted one of the two calls.
    """
    with _reporting:
        change(threading.get_ident())
        session.send(p.Blocked(bool(runtime.process.blocked_threads)))


def _wait_untimed(session: Session, ids: list[p.ObjectId], waiter: Waiter, woken: Woken) -> None:
    """Wait in a worker with no timeout, and keep the raylet informed of whether it is stalled."""
    reported: list[p.ObjectId] = []
    pause_s = p.STALLED_AFTER_S
    try:
        while not _is_woken(woken, pause_s):
            pause_s = _CHECK_STALL_EVERY_S
            ids = [key for key in ids if session.value_of(key, waiter.condition.fetch) is None]
            stalled = waiter.missing == len(ids) and _nothing_else_can_act()
            # The sample is spread over the list, so that it has each kind of task in it.
            sample = ids[:: len(ids) // p.MAX_AWAITED_IDS + 1] if stalled else []
            if sample != reported:
                reported = sample
                session.send(_stalled(sample))
    finally:
        if reported:
            session.send(p.Stalled([]))


def _stalled(ids: list[p.ObjectId]) -> p.Stalled:
    running = runtime.current()
    return p.Stalled(ids, running.task.name if running else "")


def _runs_every_call() -> bool:
    """True on the one thread that runs this worker's calls. A threaded actor has no such thread."""
    me, actor = threading.current_thread(), runtime.process.actor
    if actor and actor.constructor.is_async:
        return me.name == CALL_THREADS
    return me is threading.main_thread()


def _nothing_else_can_act() -> bool:
    """True if no other thread of the user's, and no timer, could end this worker's wait."""
    main = threading.main_thread()
    return (
        _runs_every_call()
        and not signal.getitimer(signal.ITIMER_REAL)[0]
        and all(
            each is main or each.name.startswith(_ROOST_THREAD_PREFIX)
            for each in threading.enumerate()
        )
    )


def _is_woken(woken: Woken, timeout_s: float) -> bool:
    try:
        return woken.get(timeout=timeout_s)
    except queue.Empty:
        return False
