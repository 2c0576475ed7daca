"""Tests how a home follows an actor. The machines run with no event loop, on mocks of the ports."""

from types import SimpleNamespace
from unittest import mock

import pytest

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import ActorState
from roost.internal.calls_pb2 import Answer
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import ActorSpec
from roost_raylet.home.actor_calls import ActorCalls
from roost_raylet.home.creations import Creations, OwnedActor
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.objects.table import ObjectTable

ME, ACTOR = "me@here", "me@here/actor"
HOST = p.node_ref("host", "there")


@pytest.fixture
def home():
    """A home with one call that is pushed to the first incarnation of its actor."""
    peers = mock.Mock(me=ME, **{"death_of.return_value": None})
    loop = mock.Mock(in_slices=lambda items, handle: handle(items), now_us=int)
    gcs, values = mock.Mock(), mock.Mock(load=lambda value, then: then(value))
    objects = ObjectTable(peers, mock.Mock(), values, loop)
    tasks = Tasks(peers, objects, loop)
    calls = ActorCalls(peers, gcs, objects, tasks, Withdrawals(peers))
    objects.create(ACTOR)
    objects.fulfil(ACTOR, p.Value())
    task = p.Task(f"{ME}/1", "f", b"", 1, b"", (), (), actor=ACTOR)
    calls.submit(call := PendingTask(task, p.JobInfo("job", "", ME, p.JobOptions()), "caller", 0))
    last_callback(gcs.wait_actor)(state(ActorState.ALIVE))
    assert call.push == (HOST, 1)

    def finish():
        tasks.on_done(HOST, p.Done(call.queue.id, 1, p.Finished(task.id, [p.Value(b"ok")], 0.0)))

    def fire_timer():
        _, callback, *arguments = loop.later.call_args.args
        callback(*arguments)

    return SimpleNamespace(
        peers=peers,
        gcs=gcs,
        objects=objects,
        calls=calls,
        call=call,
        routes=tasks.queues,
        finish=finish,
        fire_timer=fire_timer,
        result=lambda: objects.value_of(task.id),
    )


def last_callback(port_method):
    return port_method.call_args.args[-1]


def state(actor_state):
    actor = {"state": actor_state, "node_id": "host"}
    return Answer(actor={"actor": actor, "node_address": "there", "incarnation": 1})


def test_a_result_that_the_news_of_a_death_overtook_still_counts(home):
    last_callback(home.gcs.wait_actor)(state(ActorState.DEAD))
    home.finish()
    last_callback(home.peers.request)(p.Ack())
    assert (home.result().data, home.routes) == (b"ok", {})


def test_a_silent_host_delays_a_death_only_until_a_timer(home):
    last_callback(home.gcs.wait_actor)(state(ActorState.DEAD))
    assert home.result() is None
    home.fire_timer()
    assert (home.result().failure, home.routes) == (p.Failure.ACTOR_DIED, {})
    # The host's answer may still come, and then changes nothing.
    last_callback(home.peers.request)(p.Ack())


def test_a_crash_fails_a_call_only_once_the_gcs_has_recorded_it(home):
    home.call.queue.on_lost(p.GrantLost(home.call.queue.id, 1, [home.call.task.id], "it crashed"))
    assert (home.call.state, home.result()) == (TaskState.LOST, None)
    last_callback(home.gcs.wait_restarts)(state(ActorState.DEAD))
    assert home.result().failure is p.Failure.ACTOR_DIED


def test_a_route_closes_only_when_it_has_no_calls(home):
    home.fire_timer()
    assert home.routes
    home.finish()
    home.fire_timer()
    assert not home.routes
    home.gcs.wait_actor.return_value.cancel.assert_called_once()


def test_a_kill_is_answered_after_the_calls_have_failed(home):
    results = []
    home.calls.kill(p.KillActor(ACTOR, restart=False), lambda _: results.append(home.result()))
    last_callback(home.gcs.call)(state(ActorState.DEAD))
    assert [result.failure for result in results] == [p.Failure.ACTOR_DIED]


def test_calls_fail_when_the_gcs_has_forgotten_their_actor(home):
    last_callback(home.gcs.wait_actor)(Refused(RefusalCode.NOT_FOUND, "no such actor"))
    assert (home.result().failure, home.routes) == (p.Failure.ACTOR_DIED, {})


@pytest.mark.parametrize("restart", [False, True])
def test_a_kill_is_refused_if_the_handling_of_its_answer_raises(home, restart):
    home.calls.kill(p.KillActor(ACTOR, restart), reply := mock.Mock())
    with pytest.raises(AttributeError):
        last_callback(home.gcs.wait_restarts if restart else home.gcs.call)("not an answer")
    assert "a fault in the raylet" in reply.call_args.args[0].detail


@pytest.mark.parametrize("faulty", ["on_alive", "on_dead"])
def test_a_fault_in_a_route_fails_its_calls_and_the_next_call_gets_through(home, faulty):
    setattr(home.call.queue, faulty, mock.Mock(side_effect=KeyError("a bug")))
    news = ActorState.ALIVE if faulty == "on_alive" else ActorState.DEAD
    last_callback(home.gcs.wait_actor)(state(news))
    with pytest.raises(KeyError):
        last_callback(home.peers.request)(p.Ack())
    assert b"a bug" in home.result().data
    task = p.Task(f"{ME}/2", "f", b"", 1, b"", (), (), actor=ACTOR)
    home.calls.submit(later := PendingTask(task, home.call.job, "caller", 0))
    last_callback(home.gcs.wait_actor)(state(ActorState.ALIVE))
    assert later.push == (HOST, 1)


@pytest.mark.parametrize("detached", [False, True])
def test_an_actor_that_is_being_killed_is_not_handed_over(detached):
    spec, gcs = ActorSpec(id="actor", detached=detached).SerializeToString(), mock.Mock()
    actor = OwnedActor(p.CreateActor("me/actor", spec, "me/class", ()), mock.Mock(), gcs)
    actor.created = True
    assert actor.can_move
    actor.on_freed()
    assert gcs.send.called != detached
    assert actor.can_move == detached


@pytest.mark.parametrize(
    ("restarts", "cause_code", "restarts_of_replacement"),
    [
        (0, Cause.NO_HANDLE_LEFT, 1),
        (1, Cause.NO_HANDLE_LEFT, 0),
        (2, Cause.NO_HANDLE_LEFT, None),
        (0, Cause.KILLED, None),
    ],
)
def test_a_replacement_gets_only_the_restarts_that_the_last_actor_turns_out_to_have_left(
    home, restarts, cause_code, restarts_of_replacement
):
    loop = mock.Mock(now_us=int, new_id=lambda: "second")
    reporter = mock.Mock(order_after_backlogs=lambda call: call)
    creations = Creations(home.gcs, home.objects, mock.Mock(), None, reporter, loop)
    first, spec = f"{ME}/first", ActorSpec(id="first", max_restarts=2).SerializeToString()
    creations.create_actor(p.CreateActor(first, spec, ACTOR, ()), home.call.job)
    last_callback(home.gcs.call)(Answer())
    record = creations.actors[first].record
    home.objects.remove_refs([first])
    home.gcs.call.reset_mock()
    with creations.actor_for_rerun(record, home.call.task) as second:
        home.objects.add_refs([second])
    assert not home.gcs.call.called
    dead = {"state": ActorState.DEAD, "restarts": restarts}
    last_callback(home.gcs.wait_actor)(Answer(actor={"actor": dead, "cause_code": cause_code}))
    if restarts_of_replacement is None:
        assert not home.gcs.call.called
        assert home.objects.value_of(second).failure is p.Failure.ACTOR_DIED
    else:
        assert home.gcs.call.call_args.args[0].create_actor.max_restarts == restarts_of_replacement


def test_a_fault_fails_a_new_actor_and_a_wait_for_a_group(home):
    loop = mock.Mock(now_us=int)
    creations = Creations(home.gcs, home.objects, mock.Mock(), None, mock.Mock(), loop)
    actor, ready = f"{ME}/new", f"{ME}/ready"
    creations.create_actor(
        SimpleNamespace(actor=actor, constructor=ACTOR, inputs=(), spec=b""), None
    )
    creations.watch_group(mock.Mock(id=ready), None)
    for object_id, port_method in ((actor, home.gcs.call), (ready, home.gcs.wait_group)):
        with pytest.raises(AttributeError):
            last_callback(port_method)(Refused(RefusalCode.NOT_FOUND, "no such group"))
        assert b"a fault in the raylet" in home.objects.value_of(object_id).data
