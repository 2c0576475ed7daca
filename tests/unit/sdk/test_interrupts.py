"""Tests that Ctrl-C and `cancel` raise KeyboardInterrupt wherever the main thread happens to be."""

import contextlib
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from roost import protocol as p
from roost.sdk.client.refs import ObjectRef
from roost.sdk.client.session import Session, incoming
from roost.sdk.client.transport import SocketTransport
from roost.sdk.client.waiters import WaitCondition, Waiter


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        job = p.JobInfo("job", "namespace", "home@here", p.JobOptions())
        yield Session(SocketTransport(ours), p.Welcome(job, job.home, "0", "", {}, {})), theirs


def received(session, theirs, last):
    with ThreadPoolExecutor() as threads:
        messages = threads.submit(lambda: list(incoming(SocketTransport(theirs))))
        session.send(last)
        session.close("done")
        return messages.result()


def test_a_message_that_was_cut_short_still_arrives_whole(ends):
    session, theirs = ends
    large, main = p.Put("large", p.Value(bytes(2**24))), threading.get_ident()

    def interrupt_once_it_has_begun():
        theirs.recv(1, socket.MSG_PEEK)
        signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt_once_it_has_begun).start()
    with pytest.raises(KeyboardInterrupt):
        session.send(large)
    signal.signal(signal.SIGUSR1, before)
    assert received(session, theirs, p.LeaseStarted()) == [large, p.LeaseStarted()]


def test_dropping_a_reference_runs_no_code_that_would_swallow_an_interrupt(ends):
    session, _ = ends
    ref, events = ObjectRef("id", session, is_new=True), []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del ref
    sys.setprofile(None)
    assert "call" not in events
    assert session.dropped.get_nowait() == "id"


def test_a_wait_that_was_cut_short_asks_again(ends, monkeypatch):
    session, _ = ends
    session.add_first_ref("id")
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(session, "send", lambda message: signal.default_int_handler(0, None))
        session.watch(["id"], Waiter(WaitCondition(1, fetch=True), int))
    assert session.watch(["id"], Waiter(WaitCondition(1, fetch=True), int))
    assert not session.watch(["id"], Waiter(WaitCondition(1, fetch=True), int))


def test_a_message_that_cannot_be_sent_loses_no_other(ends):
    session, theirs = ends
    session.add_ref("id")
    with pytest.raises(UnicodeEncodeError):
        session.send(p.Exiting(p.ExitKind.CONSTRUCTOR_RAISED, "\udc80"))
    assert received(session, theirs, p.LeaseStarted()) == [p.AddRef("id"), p.LeaseStarted()]
