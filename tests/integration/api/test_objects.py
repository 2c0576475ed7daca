"""Tests objects on a real cluster: large values, borrowed references, and when each is freed."""

import hashlib
import pickle

import pytest

import roost
from tests.support.driving import Caller, call, cluster_of, driving, node_id, stored_blobs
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
