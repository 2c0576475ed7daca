"""Tests objects on a real cluster: large values, borrowed references, and when each is freed."""

import hashlib
import pickle
import sys
import threading

import pytest

import roost
from roost.exceptions import ObjectFreedError
from roost.experimental import get_local_object_locations, get_object_locations
from roost.sdk.api.object_store import call_when_freed, reruns
from roost.sdk.client import runtime
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    node_id,
    stored_blobs,
    until_exists,
)
from tests.support.waiting import wait_until

LARGE = 3 * 10**6
left, right = (call.options(resources={side: 0.01}) for side in ("left", "right"))


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file = cluster_of({"CPU": 0}, left={"CPU": 1, "left": 1}, right={"CPU": 1, "right": 1})
    return start_module_cluster(file)


@pytest.fixture(autouse=True, params=["socket", "grpc"])
def job(request, cluster):
    with driving(cluster, by=request.param):
        yield
    wait_until(lambda: not stored_blobs(cluster))


def digest(data):
    return hashlib.sha1(data).hexdigest()


def pattern(size):
    return bytes(range(251)) * (size // 251)


def test_200_megabytes_cross_nodes_intact():
    made = left.remote(pattern, 200 * 10**6)
    assert roost.get(right.remote(digest, made)) == digest(roost.get(made))
    assert roost.get(right.remote(len, made)) == 200 * 10**6 // 251 * 251


def test_large_arguments_and_closures():
    data = pattern(LARGE)

    @roost.remote
    def closure():
        return digest(data)

    found = [left.remote(digest, data), right.remote(digest, roost.put(data)), closure.remote()]
    assert roost.get(found) == [digest(data)] * 3


def test_a_large_buffer_is_read_in_place():
    def inspect(buffers):
        return [(memoryview(each).readonly, digest(each)) for each in buffers]

    first, second = bytearray(pattern(5 * 10**6)), bytearray(pattern(LARGE))
    ref = roost.put([pickle.PickleBuffer(first), pickle.PickleBuffer(second)])
    assert roost.get(left.remote(inspect, ref)) == [(True, digest(first)), (True, digest(second))]


def test_a_large_result_stays_where_it_was_made_until_it_is_read(cluster):
    made = left.remote(pattern, LARGE)
    roost.wait([made], fetch_local=False)
    assert len(stored_blobs(cluster)) == 1
    roost.wait([made])
    assert len(stored_blobs(cluster)) == 2
    del made
    wait_until(lambda: not stored_blobs(cluster))


def test_a_result_that_nobody_keeps_is_freed(cluster):
    left.remote(pattern, LARGE)
    roost.get(left.remote(int))
    wait_until(lambda: not stored_blobs(cluster))


def test_an_object_lives_inside_another(cluster):
    outer = roost.put({"inner": roost.put([roost.put(pattern(LARGE))])})
    found = right.remote(lambda box: digest(roost.get(roost.get(box["inner"])[0])), outer)
    del outer
    assert roost.get(found) == digest(pattern(LARGE))
    wait_until(lambda: not stored_blobs(cluster))


def test_a_reference_in_a_result_outlives_the_worker_that_made_it(cluster):
    ref = roost.get(left.options(max_calls=1).remote(lambda: roost.put(pattern(LARGE))))
    assert roost.get(right.remote(digest, ref)) == digest(pattern(LARGE))
    del ref
    wait_until(lambda: not stored_blobs(cluster))


def test_a_reference_survives_being_handed_on_by_nodes_that_drop_it_at_once():
    @roost.remote(resources={"right": 0.01}, num_cpus=0)
    class Keeper:
        def __init__(self):
            self.refs = []

        def keep(self, refs):
            self.refs += refs

        def read(self):
            return roost.get(self.refs)

    # The owner is on the node "left". The driver passes each reference on, and only the actor on
    # "right" keeps it.
    producer, keeper = (
        Caller.options(resources={"left": 0.01}, num_cpus=0).remote(),
        Keeper.remote(),
    )
    for n in range(200):
        keeper.keep.remote(producer.call.remote(lambda n: [roost.put(n)], n))
    assert roost.get(keeper.read.remote()) == list(range(200))


def test_a_borrower_waits_for_an_object_that_is_not_ready():
    inner = roost.get(left.remote(lambda: right.remote(node_id)))
    assert roost.get(inner) == roost.get(right.remote(node_id))


def test_a_reference_that_a_user_pickles_stays_valid():
    text = pickle.dumps(roost.put("kept"))
    assert roost.get(left.remote(lambda: roost.get(pickle.loads(text)))) == "kept"


def places(ref, ask=get_object_locations):
    found = ask([ref])[ref]
    return found["object_size"], set(found["node_ids"])


def test_an_objects_size_and_nodes_are_known_to_its_owner_and_to_a_borrower(tmp_path):
    on_left, on_right = roost.get([left.remote(node_id), right.remote(node_id)])
    made = left.remote(lambda: until_exists(tmp_path / "go") or pattern(LARGE))
    assert places(made) == places(made, get_local_object_locations) == (None, set())
    (tmp_path / "go").touch()
    roost.wait([made], fetch_local=False)
    size, nodes = places(made, get_local_object_locations)
    assert (size, nodes) == (pytest.approx(LARGE, rel=0.001), {on_left})
    assert roost.get(right.remote(lambda box: places(box[0]), [made])) == (size, {on_left})
    roost.get(right.remote(len, made))
    wait_until(lambda: places(made) == (size, {on_left, on_right}))
    small = roost.put(bytes(1000))
    unread = places(small)
    roost.get(small)
    assert unread == places(small) == (pytest.approx(1000, abs=50), set())


def test_a_notice_comes_once_no_process_task_or_value_refers_to_an_object(tmp_path):
    ref, freed = roost.put(pattern(LARGE)), threading.Event()
    call_when_freed(ref, freed.set)
    box, reading = roost.put([ref]), left.remote(lambda _: until_exists(tmp_path / "go"), ref)
    del ref, box
    runtime.session().flush_removed_refs()
    runtime.session().catch_up()
    assert not freed.is_set()
    (tmp_path / "go").touch()
    roost.get(reading)
    assert freed.wait(30)


@pytest.mark.parametrize("size", [1000, LARGE])
def test_a_freed_object_is_gone_for_all_who_had_read_it(cluster, size):
    def read():
        return len(roost.get(sys.kept[0]))

    made, freed = left.remote(pattern, size), threading.Event()
    call_when_freed(made, freed.set)
    reader = Caller.options(resources={"right": 0.01}, num_cpus=0).remote()
    reader.call.remote(lambda box: setattr(sys, "kept", box), [made])
    assert roost.get(reader.call.remote(read)) == len(roost.get(made))
    # A borrower frees it, and is the first to find it gone.
    with pytest.raises(ObjectFreedError):
        roost.get(reader.call.remote(lambda: roost.internal.free(sys.kept) or read()))
    assert freed.wait(30)
    for ref in (made, left.remote(len, made)):
        with pytest.raises(ObjectFreedError, match=r"internal\.free"):
            roost.get(ref)
    wait_until(lambda: not stored_blobs(cluster))


def test_an_object_with_no_value_is_freed_once_it_has_one_and_so_is_what_it_holds(
    cluster, tmp_path
):
    made = left.remote(lambda: until_exists(tmp_path / "go") or [roost.put(pattern(LARGE))])
    roost.internal.free(made)
    call_when_freed(made, (freed := threading.Event()).set)
    assert not roost.wait([made], timeout=0)[0]
    (tmp_path / "go").touch()
    assert freed.wait(30)
    with pytest.raises(ObjectFreedError):
        roost.get(made)
    wait_until(lambda: not stored_blobs(cluster))


def test_a_freed_result_is_made_again_for_a_lost_one_that_needs_it(cluster, tmp_path):
    @roost.remote(resources={"right": 0.01}, _labels={"stage": "2"})
    def second_stage(data):
        if (tmp_path / "lost").exists():
            until_exists(tmp_path / "go")
        yield data[::-1]

    first = left.remote(pattern, LARGE)
    (second,) = second_stage.remote(first)
    roost.internal.free([first])
    with pytest.raises(ObjectFreedError):
        roost.get(first)
    wait_until(lambda: len(stored_blobs(cluster)) == 1)
    (tmp_path / "lost").touch()
    stored_blobs(cluster)[0].unlink()
    found = left.options(num_cpus=0).remote(lambda box: digest(roost.get(box[0])), [second])
    wait_until(lambda: [(each.labels, each.count) for each in reruns()] == [({"stage": "2"}, 1)])
    (tmp_path / "go").touch()
    assert roost.get(found) == digest(pattern(LARGE)[::-1])
    assert roost.get(first) == pattern(LARGE)
    wait_until(lambda: not reruns())


def test_misuse_of_free_and_of_locations_is_named():
    with pytest.raises(TypeError, match="free takes a list of ObjectRefs, not str"):
        roost.internal.free("ref")
    with pytest.raises(TypeError, match="free takes ObjectRefs, but was given int"):
        roost.internal.free([1])
    with pytest.raises(TypeError, match="takes a list of ObjectRefs, not ObjectRef"):
        get_object_locations(roost.put(1))
    with pytest.raises(TypeError, match="_labels must have only str keys and values"):
        left.options(_labels={"stage": 2})
    roost.internal.free([])
    assert get_object_locations([]) == {}
