"""Waiting for objects. A worker that waits lends out its CPU, and says when it is stalled."""

import queue
import signal
import threading
import time

from roost import protocol as p
from roost.sdk.client import runtime
from roost.sdk.client.session import Need, Session, Waiter

LONGEST_WAIT_S = 10**9
# The name of the threads that run the calls of a threaded or async actor.
CALL_THREADS = "roost-actor"
# A wait that is over by then is not worth lending a CPU for.
_LEND_AFTER_S = 0.002
_STALL_REVIEW_S = 1.0
_OWN_THREADS = "roost-"

Woken = queue.SimpleQueue[bool]


def block(
    session: Session, ids: list[p.ObjectId], need: Need, timeout_s: float | None, lend: bool
) -> None:
    """Until the need is met or the time is up. The ids are distinct."""
    began = time.monotonic()
    woken = Woken()
    waiter = Waiter(need, lambda: woken.put(True))
    left_s = LONGEST_WAIT_S if timeout_s is None else timeout_s
    try:
        asked = session.watch(ids, waiter)
        if _take(woken, min(left_s, _LEND_AFTER_S) if lend else left_s):
            return
        if lend and left_s > _LEND_AFTER_S:
            with runtime.lending(session):
                if timeout_s is None and runtime.process.is_worker:
                    _wait_untimed(session, ids, waiter, woken)
                    return
                if _take(woken, max(0, began + left_s - time.monotonic())):
                    return
        if asked:
            # However short the timeout, what the home already has counts as ready.
            session.ask(p.Ping())
    finally:
        session.unwatch(waiter)
        if waiter.missing:
            session.check_open()


def _wait_untimed(session: Session, ids: list[p.ObjectId], waiter: Waiter, woken: Woken) -> None:
    told: list[p.ObjectId] = []
    pause_s = p.STALLED_AFTER_S
    try:
        while not _take(woken, pause_s):
            pause_s = _STALL_REVIEW_S
            ids = [key for key in ids if session.value_of(key, waiter.need.fetch) is None]
            stalled = waiter.missing == len(ids) and _nothing_else_can_act()
            # Spread over the list, so as to meet each kind of task in it.
            sample = ids[:: len(ids) // p.MAX_AWAITED_IDS + 1] if stalled else []
            if sample != told:
                told = sample
                session.send(_stalled(sample))
    finally:
        if told:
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
    main = threading.main_thread()
    return (
        _runs_every_call()
        and not signal.getitimer(signal.ITIMER_REAL)[0]
        and all(
            each is main or each.name.startswith(_OWN_THREADS) for each in threading.enumerate()
        )
    )


def _take(woken: Woken, timeout_s: float) -> bool:
    try:
        return woken.get(timeout=timeout_s)
    except queue.Empty:
        return False
