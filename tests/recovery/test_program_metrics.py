"""Tests that a program's counter outlives its node and the GCS leader, on a real cluster."""

import os
import signal

import roost
from roost.util.metrics import Counter
from tests.support.control_client import Control
from tests.support.driving import call, cluster_of, driving, node_id
from tests.support.metrics import samples
from tests.support.waiting import wait_until


def test_a_counter_goes_on_after_a_drain_and_a_failover(start_cluster):
    cluster = start_cluster(cluster_of({"CPU": 0}, worker={"CPU": 1}), "--gcs-replicas", 2)
    control, rows = Control(cluster.address, cluster.token), Counter("rows")

    def read():
        rows.inc(10)
        return node_id()

    def total():
        return sum(each.value for each in samples(control.GetMetrics().text, "ray_rows_total"))

    def leader_pid():
        status = control.status()
        return status and next((each.pid for each in status.services if each.leader), None)

    with driving(cluster):
        # The later calls fall in the raylet's pause between two batches.
        (node,) = {roost.get(call.remote(read)) for _ in range(3)}
        control.DrainNode(node_id=node)
        wait_until(lambda: node not in [each.id for each in control.workers()] and total() == 30)
        os.kill(old := wait_until(leader_pid), signal.SIGKILL)
        wait_until(lambda: leader_pid() not in (None, old))
        assert total() == 30
        roost.get(call.remote(read))
        wait_until(lambda: total() == 40)
