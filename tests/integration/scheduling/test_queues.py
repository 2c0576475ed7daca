"""Tests queues as users meet them: in `init`, `submit`, `apply` and the status."""

import json

import pytest

import roost
from tests.support.driving import Caller, cluster_of, driving, reason_of, script
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 2})


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(FILE | {"queues": {"lab": {"limit": {"CPU": 1}}}})


def queue(cluster, name):
    return next(each for each in cluster.status()["queues"] if each["name"] == name)


def apply(cluster, cpus):
    queues = cluster.write("queues.yaml", json.dumps({"queues": {"lab": {"limit": {"CPU": cpus}}}}))
    return cluster.roost("apply", cluster.write("new.yaml", json.dumps(FILE)), "--queues", queues)


def test_a_limit_holds_work_back_until_it_is_raised(cluster):
    with driving(cluster, queue="lab"):
        first, second = (Caller.options(num_cpus=1).remote() for _ in range(2))
        roost.get(first.call.remote(int))
        wait_until(lambda: reason_of(second) == "QUEUE_LIMIT")
        lab = queue(cluster, "lab")
        assert (lab["used"], lab["share"], lab["waiting"]) == ({"CPU": 1}, 0.5, 1)
        rows = map(str.split, cluster.roost("status").stdout.splitlines())
        assert ["lab", "1", "50%", "1", "1", "CPU", "1", "CPU"] in rows
        assert apply(cluster, cpus=2).returncode == 0
        assert roost.get(second.call.remote(int)) == 0


def test_a_submitted_jobs_driver_is_in_its_queue(cluster):
    apply(cluster, cpus=1)
    source = """
        import roost

        ref = roost.remote(num_cpus=2)(lambda: 0).remote()
        while (found := roost.why(ref)) and found.outlook == "coming":
            pass
        print(found.reason)
    """
    done = cluster.roost("submit", "--queue", "lab", "--cpu", "1", "--", *script(cluster, source))
    assert done.stdout == "QUEUE_LIMIT\n", done.stderr


def test_an_unknown_queue_is_an_error_that_names_the_known_ones(cluster):
    words = "there is no queue 'lob': the cluster has default and lab"
    done = cluster.roost("submit", "--queue", "lob", "--", "true")
    assert done.returncode and words in done.stderr
    with pytest.raises(ValueError, match=words), driving(cluster, queue="lob"):
        pass
