"""Which cause a host reports for an actor's end, when several come together."""

import signal
from unittest import mock

import pytest
from msgspec import msgpack

from roost import protocol as p
from roost.internal.notices_pb2 import LeaseNotice
from roost_raylet.gcs.kill_causes import KILLED
from roost_raylet.host.actor_lease import ActorLease
from roost_raylet.host.workers import Exit


@pytest.fixture
def lease():
    site, payload = mock.Mock(), msgpack.encode(p.ActorPayload("node@here/class", b""))
    site.home.background.spawn.side_effect = lambda start: start.close() or mock.Mock()
    lease = ActorLease(site, LeaseNotice(id=1, actor={"payload": payload}), mock.Mock())
    lease.worker = worker = mock.Mock(pid=0, killed=False)
    worker.kill.side_effect = lambda: setattr(worker, "killed", True)
    lease.on_message(p.Constructed("Actor"))
    return lease


def test_the_clean_up_after_exit_actor_has_a_time_limit_and_its_end_is_no_crash(lease):
    lease.on_message(p.Exiting("it called exit_actor()"))
    lease.site.workers.retire.assert_called_once_with(lease.worker)
    lease.worker.kill()
    lease.on_exit(Exit(-signal.SIGKILL, "it was killed by SIGKILL", None))
    status = lease.status
    assert (status.detail, status.final, status.crashed) == ("it called exit_actor()", True, False)


@pytest.mark.parametrize(("exit_code", "cause"), [(-signal.SIGKILL, KILLED), (7, "it exited")])
def test_an_exit_that_a_kill_did_not_cause_is_a_crash(lease, exit_code, cause):
    lease.revoke(KILLED)
    lease.on_exit(Exit(exit_code, "it exited", None))
    assert (lease.status.detail, lease.status.crashed) == (cause, cause != KILLED)


@pytest.mark.parametrize("exit_code", [-signal.SIGKILL, 7])
def test_a_crash_as_its_node_leaves_is_no_preemption(lease, exit_code):
    lease.evict("its node is leaving")
    lease.on_exit(Exit(exit_code, "it exited", None))
    status = lease.status
    crash, preemption = ("it exited", "", True), ("its node is leaving", "ACTOR_PREEMPTED", False)
    expected = crash if exit_code == 7 else preemption
    assert (status.detail, status.failure.upper(), status.crashed) == expected


def test_a_constructor_that_fails_only_after_the_kill_is_no_crash(lease):
    lease.revoke(KILLED)
    lease.on_message(p.Exiting("its input was cancelled", p.Failure.ACTOR_INIT_FAILED))
    lease.on_exit(Exit(1, "it exited", None))
    assert (lease.status.detail, lease.status.crashed) == (KILLED, False)
