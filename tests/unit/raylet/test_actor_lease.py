"""Tests which cause a host reports for an actor's end, when several coincide."""

import signal
from unittest import mock

import pytest
from msgspec import msgpack

from roost import protocol as p
from roost.internal.causes_pb2 import Cause
from roost.internal.notices_pb2 import LeaseNotice
from roost_raylet.host.actor_lease import ActorLease
from roost_raylet.host.workers import ExitInfo

KILLED = Cause(code=Cause.KILLED)
EXITED = Cause(code=Cause.WORKER_ENDED)
PREEMPTED = Cause(code=Cause.PREEMPTED, node_id="here")


@pytest.fixture
def lease():
    host, payload = mock.Mock(), msgpack.encode(p.ActorPayload("node@here/class", b""))
    host.home.background.spawn.side_effect = lambda start: start.close() or mock.Mock()
    host.home.background.now_s.return_value = 0.0
    lease = ActorLease(host, LeaseNotice(id=1, actor={"payload": payload}), mock.Mock())
    lease.worker = worker = mock.Mock(is_dying=False, killed=False)
    worker.kill.side_effect = lambda: setattr(worker, "killed", True)
    lease.on_message(p.ActorConstructed("Actor"))
    return lease


def test_the_clean_up_after_exit_actor_has_a_time_limit_and_its_end_is_no_crash(lease):
    lease.on_message(p.Exiting(p.ExitKind.EXIT_ACTOR))
    lease.host.workers.retire.assert_called_once_with(lease.worker)
    lease.worker.kill()
    lease.on_exit(ExitInfo(-signal.SIGKILL, EXITED, None))
    status = lease.status
    assert (status.cause.code, status.final, status.crashed) == (
        Cause.CALLED_EXIT_ACTOR,
        True,
        False,
    )


@pytest.mark.parametrize(("exit_code", "cause"), [(-signal.SIGKILL, KILLED), (7, EXITED)])
def test_an_exit_that_a_kill_did_not_cause_is_a_crash(lease, exit_code, cause):
    lease.revoke(KILLED)
    lease.on_exit(ExitInfo(exit_code, EXITED, None))
    assert (lease.status.cause, lease.status.crashed) == (cause, cause != KILLED)


@pytest.mark.parametrize("exit_code", [-signal.SIGKILL, 7])
def test_a_crash_as_its_node_leaves_is_no_preemption(lease, exit_code):
    lease.run("home@there", p.Task("home@there/call", "call", b"", 1, b"", (), ()))
    lease.evict(PREEMPTED)
    lease.on_exit(ExitInfo(exit_code, EXITED, None))
    assert lease.host.peers.send.call_args.args[1].crashed == (exit_code == 7)
    status = lease.status
    crash, preemption = (EXITED, "", True), (PREEMPTED, "ACTOR_PREEMPTED", False)
    expected = crash if exit_code == 7 else preemption
    assert (status.cause, status.failure.upper(), status.crashed) == expected


def test_a_constructor_that_fails_only_after_the_kill_is_no_crash(lease):
    lease.revoke(KILLED)
    lease.on_message(p.Exiting(p.ExitKind.CONSTRUCTOR_RAISED, "its input was cancelled"))
    lease.on_exit(ExitInfo(1, EXITED, None))
    assert (lease.status.cause, lease.status.crashed) == (KILLED, False)
