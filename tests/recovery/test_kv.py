"""Tests that the key-value store loses nothing to a fault of the GCS, of Redis or of the head."""

import os
import signal

from roost.sdk.cluster_state import kv
from tests.recovery.test_head_crash import Nodes
from tests.recovery.test_healing import delete_redis, pid_of
from tests.support.control_client import Control
from tests.support.driving import cluster_of, driving
from tests.support.waiting import wait_until

IMPORT = "bool(kv := __import__('roost.sdk.cluster_state.kv', fromlist=['kv']))"


def test_entries_outlive_the_gcs_and_redis_and_are_never_stored_there(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 0}))
    control = Control(cluster.address, cluster.token)
    with driving(cluster):
        kv.put("first-key", "first-value")
        os.kill(pid_of(control, "gcs"), signal.SIGKILL)
        kv.put("second", "2")
        wait_until(control.status)
        files = [path for path in cluster.state_dir.rglob("*") if path.is_file()]
        assert any(path.suffix == ".aof" for path in files)
        assert not [path for path in files if path.exists() and b"first-" in path.read_bytes()]
        delete_redis(cluster, control)
        assert (kv.get("first-key"), kv.get("second")) == (b"first-value", b"2")
    with driving(cluster):
        wait_until(lambda: not kv.list_keys(""))


def test_a_job_on_another_node_keeps_its_entries_when_the_head_crashes(start_cluster, sandbox):
    nodes = Nodes(start_cluster(cluster_of({"CPU": 0})), sandbox)
    head, (home,) = nodes.head(), nodes.join(1)
    job, on_head = nodes.job(home), nodes.job(head)
    assert job(IMPORT)
    assert on_head(IMPORT)
    assert job("[kv.put(key, '1') for key in ('kept', 'deleted', 'taken')]") == [False] * 3
    assert on_head("kv.delete('deleted'), kv.put('taken', '2')") == (1, True)

    os.kill(head["pid"], signal.SIGKILL)
    assert job("kv.list_keys(''), kv.get('kept')") == ([b"kept"], b"1")
    nodes.end(home, signal.SIGKILL)
    later = nodes.job(nodes.head())
    assert later(IMPORT)
    wait_until(lambda: later("kv.list_keys('')") == [])
