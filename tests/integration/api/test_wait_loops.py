"""Tests that loops over many references look at each of them a fixed number of times."""

import pytest

import roost
from roost.sdk.client.session import Session
from roost.util import as_completed
from tests.support.driving import call, cluster_of, driving, until_exists

COUNT = 2000


@pytest.fixture(scope="module", autouse=True)
def cluster(start_module_cluster):
    cluster = start_module_cluster(cluster_of({"CPU": 2}))
    with driving(cluster):
        yield cluster


@pytest.fixture
def looks(monkeypatch):
    """Give the list of the objects whose values this process has looked up."""
    seen, value_of = [], Session.value_of

    def counted(session, object_id, fetch):
        seen.append(object_id)
        return value_of(session, object_id, fetch)

    monkeypatch.setattr(Session, "value_of", counted)
    return seen


def test_as_completed_is_linear(looks):
    refs = [call.remote(int, n) for n in range(COUNT)]
    assert sorted(as_completed(refs, chunk_size=1)) == [*range(COUNT)]
    assert len(looks) < 10 * COUNT
    assert list(as_completed(refs, yield_obj_refs=True)) == refs


def test_a_loop_of_waits_looks_only_as_far_as_the_first_that_is_ready(looks):
    rest = [roost.put(n) for n in range(COUNT)]
    roost.get(rest)
    for n in range(COUNT):
        (ready,), rest = roost.wait(rest)
        assert roost.get(ready) == n
    assert len(looks) < 10 * COUNT


def test_a_list_that_changed_since_the_last_wait_is_checked_again():
    _, rest = roost.wait([roost.put(n) for n in range(3)])
    rest[1] = rest[0]
    with pytest.raises(ValueError, match="repeated"):
        roost.wait(rest)


def test_a_short_chunk_comes_when_the_time_is_up(tmp_path):
    refs = [call.remote(until_exists, tmp_path / "go"), call.remote(int, 1)]
    results = as_completed(refs, timeout=0.01)
    assert next(results) == 1
    (tmp_path / "go").touch()
    assert list(results) == [None]


def test_a_task_lends_its_cpus_while_it_waits():
    def parent():
        return sorted(as_completed([call.remote(int, n) for n in range(5)], chunk_size=2))

    assert roost.get(call.options(num_cpus=2).remote(parent)) == [*range(5)]
