"""Tests nodes that leave on purpose, and hand over their objects first."""

import contextlib
import os
import re
import resource
import signal

import psutil
import pytest

import roost
from roost import exceptions
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    is_gone,
    node_id,
    raylet_pid,
    stored_blobs,
    until_exists,
)
from tests.support.joining import alive, joining, on
from tests.support.waiting import wait_until

LARGE = 10**6
DATA = b"x" * LARGE


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 0, "head": 1}))


@pytest.fixture
def join(cluster, sandbox):
    yield from joining(cluster, sandbox)


def drain(cluster, raylet, *options):
    done = cluster.roost("drain", raylet.id, *options)
    assert done.returncode == 0, done.stderr


def state_of(cluster, node):
    return next(each["state"] for each in cluster.status()["nodes"] if each["id"] == node)


def gated(folder, name):
    """Return a function for a task, which shows that it has begun and then waits for the test."""

    def run():
        (folder / f"{name}-begun").touch()
        until_exists(folder / name)
        return [roost.put(b"x" * LARGE)], node_id()

    return run


def make_things(elsewhere):
    there = call.options(**elsewhere)
    nested = there.remote(lambda: b"x" * LARGE)
    roost.wait([nested], fetch_local=False)
    return {
        "small": roost.put(5),
        "large": roost.put(DATA),
        "box": roost.put([roost.put([roost.put(DATA)])]),
        "nested": nested,
        "error": there.remote(divmod, 1, 0),
        "actor": Caller.options(**elsewhere, max_restarts=1, max_task_retries=1).remote(),
    }


def read_things(things):
    with pytest.raises(ZeroDivisionError):
        roost.get(things["error"])
    innermost = roost.get(roost.get(things["box"])[0])[0]
    found = roost.get([things["small"], things["large"], innermost, things["nested"]])
    assert found == [5, DATA, DATA, DATA]
    return roost.get(things["actor"].call.remote(os.getpid))


def test_what_a_node_made_outlives_it_everywhere_and_is_still_freed(join, cluster, sandbox):
    leaving, staying = join(), join()
    result = call.options(**on(leaving)).remote(lambda: DATA)
    things = roost.get(call.options(**on(leaving)).remote(make_things, on(staying)))
    roost.wait([result], fetch_local=False)
    drain(cluster, leaving)
    assert leaving.wait(20) == 0
    wait_until(lambda: leaving.id not in alive())

    late = join()
    first_pid = roost.get(call.options(**on(late)).remote(read_things, things))
    assert roost.why(things["small"]) is None
    os.kill(first_pid, signal.SIGKILL)
    second_pid = read_things(things)
    assert second_pid != first_pid
    assert roost.get(result) == DATA

    del things, result
    wait_until(lambda: is_gone(second_pid) and not stored_blobs(cluster) + stored_blobs(sandbox))


def test_references_that_are_passed_around_while_nodes_leave_stay_valid(join, cluster, sandbox):
    producers, staying = [join(), join()], join()
    refs = []
    for producer, other in zip(producers, reversed(producers), strict=True):
        make = call.options(**on(producer)).remote
        refs += roost.get(make(lambda: [roost.put(b"x" * size) for size in (1, LARGE) * 10]))
        # Each of the two also stores what the other owns.
        refs += roost.get(
            make(lambda there: [call.options(**there).remote(bytes, LARGE)], on(other))
        )
    roost.wait(refs, num_returns=len(refs), fetch_local=False)
    echo = call.options(**on(staying)).remote
    for producer in producers:
        producer.terminate()
    while len(alive()) > 2:
        # Only the messages on their way refer to them.
        refs = echo(list, refs)
        refs = roost.get(refs)
    assert sum(map(len, roost.get(refs))) == 20 + 22 * LARGE
    del refs
    wait_until(lambda: not stored_blobs(cluster) + stored_blobs(sandbox))


def test_a_preempted_node_finishes_its_tasks_but_does_not_wait_for_idle_actors(join, tmp_path):
    leaving = join("--preemption-grace=600")
    made = call.options(**on(leaving)).remote(
        lambda: Caller.options(name="kept", lifetime="detached", max_restarts=1).remote()
    )
    actor = roost.get(made)
    assert roost.get(actor.call.remote(node_id)) == leaving.id
    running = call.options(max_retries=0).remote(gated(tmp_path, "go"))
    wait_until((tmp_path / "go-begun").exists)
    leaving.terminate()
    other_node = join()
    (tmp_path / "go").touch()
    assert leaving.wait(20) == 0
    (inner,), where = roost.get(running)
    assert (roost.get(inner), where) == (DATA, leaving.id)
    del actor, made
    assert roost.get(roost.get_actor("kept").call.remote(node_id)) == other_node.id
    roost.kill(roost.get_actor("kept"))


@pytest.mark.parametrize("how", ["drain", "sigterm"])
def test_at_the_deadline_tasks_move_and_objects_are_kept(join, cluster, tmp_path, how):
    leaving = join("--preemption-grace=2")
    (kept,) = roost.get(call.remote(lambda: [roost.put(DATA)]))
    (unmade,) = roost.get(call.remote(lambda: [call.options(resources={"no": 1}).remote(int)]))
    retried, once = (call.options(max_retries=n).remote(gated(tmp_path, f"go{n}")) for n in (1, 0))
    actor = Caller.options(**on(leaving)).remote()
    cut_short = actor.call.remote(gated(tmp_path, "never"))
    wait_until(lambda: len(list(tmp_path.glob("*-begun"))) == 3)
    if how == "drain":
        drain(cluster, leaving, "--deadline=0.1", "--detach")
    else:
        leaving.terminate()
    other_node = join()
    assert leaving.wait(20) == 0
    (tmp_path / "go1").touch()
    assert (roost.get(retried)[1], roost.get(kept)) == (other_node.id, DATA)
    with pytest.raises(
        exceptions.WorkerCrashedError, match=f"{leaving.id} was (drained|preempted)"
    ):
        roost.get(once)
    with pytest.raises(exceptions.OwnerDiedError, match=leaving.id):
        roost.get(unmade)
    for ref in (cut_short, actor.call.remote(int)):
        with pytest.raises(exceptions.ActorDiedError) as death:
            roost.get(ref)
        assert death.value.preempted


def test_a_second_signal_stops_a_preempted_raylet_at_once(join, cluster, tmp_path):
    leaving = join("--preemption-grace=600")
    call.options(max_retries=0).remote(gated(tmp_path, "never"))
    wait_until((tmp_path / "never-begun").exists)
    leaving.terminate()
    wait_until(lambda: state_of(cluster, leaving.id) == "DRAINING")
    leaving.terminate()
    assert leaving.wait(20) == 0


def test_a_preempted_node_hands_over_while_the_gcs_is_away(join, cluster):
    leaving = join("--preemption-grace=600")
    (ref,) = roost.get(call.remote(lambda: [roost.put(DATA)]))
    gcs = next(each["pid"] for each in cluster.status()["services"] if each["role"] == "gcs")
    os.kill(gcs, signal.SIGSTOP)
    try:
        leaving.terminate()
        assert leaving.wait(20) == 0
    finally:
        os.kill(gcs, signal.SIGCONT)
    assert roost.get(ref) == DATA


@contextlib.contextmanager
def little_room_at_the_head(cluster):
    head = psutil.Process(raylet_pid(cluster, node_id()))
    head.rlimit(resource.RLIMIT_FSIZE, (2 * LARGE, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        head.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_what_the_head_has_no_room_for_goes_to_another_node_and_a_loss_names_that(join, cluster):
    leaving, other = join(), join()
    kept, lost = (call.options(**on(leaving)).remote(bytes, 3 * LARGE) for _ in range(2))
    roost.wait([kept, lost], num_returns=2, fetch_local=False)
    with little_room_at_the_head(cluster):
        leaving.terminate()
        assert leaving.wait(20) == 0
    assert len(roost.get(kept)) == 3 * LARGE
    other.kill()
    with pytest.raises(exceptions.ObjectLostError, match=f"node {other.id} died"):
        roost.get(lost)


def test_a_drain_says_what_keeps_the_node_and_ends_when_that_is_gone(join, cluster):
    leaving = join()
    too_large = call.options(**on(leaving)).remote(bytes, 3 * LARGE)
    roost.wait([too_large], fetch_local=False)
    with little_room_at_the_head(cluster):
        draining = cluster.spawn_roost("drain", leaving.id)
        assert re.search("cannot leave yet: .* disk is full", draining.stderr.readline())
    assert (draining.wait(20), leaving.wait(20)) == (0, 0)
    assert len(roost.get(too_large)) == 3 * LARGE


def test_an_idle_node_hands_over_and_leaves_unless_there_is_no_room(start_cluster):
    file = cluster_of({"CPU": 0}, worker={"CPU": 1})
    file["available_node_types"]["worker"]["min_workers"] = 0
    cluster = start_cluster(file | {"idle_timeout_minutes": 0.005})

    with driving(cluster), little_room_at_the_head(cluster):
        stored, owned = call.remote(bytes, LARGE), call.remote(lambda: [roost.put(5)])
        roost.wait([stored, owned], num_returns=2, fetch_local=False)
        wait_until(lambda: len(alive()) == 1)
        assert (len(roost.get(stored)), roost.get(roost.get(owned))) == (LARGE, [5])

        too_large = call.remote(bytes, 3 * LARGE)
        wait_until(lambda: any("disk is full" in n["obstacle"] for n in cluster.status()["nodes"]))
        assert "cannot leave yet: no node took" in cluster.roost("status").stdout
        assert roost.get(call.remote(len, too_large)) == 3 * LARGE
        del too_large
        wait_until(lambda: len(alive()) == 1)
