"""Tests `cluster_utils` and `util.connect`, in scripts whose clusters are their own."""

import signal

from tests.support.driving import script
from tests.support.waiting import wait_until


def test_nodes_come_and_go_and_nothing_outlives_the_script(sandbox):
    source = """
        import os, pytest, roost
        from roost.cluster_utils import Cluster

        def alive():
            return {node["NodeID"] for node in roost.nodes() if node["Alive"]}

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
        first = cluster.add_node(num_cpus=2, labels={"zone": "a"}, env_vars={"MARK": "first"})
        with pytest.raises(TypeError, match="did you mean num_cpus"):
            cluster.add_node(num_cpu=1)
        with pytest.raises(RuntimeError, match="did not start: GPU is 2, but CUDA_VISIBLE"):
            cluster.add_node(num_gpus=2, env_vars={"CUDA_VISIBLE_DEVICES": "0"})
        second = cluster.add_node(wait=False, resources={"disk": 1})
        cluster.wait_for_nodes()
        roost.init()
        assert alive() == {node.node_id for node in cluster.list_all_nodes()}
        assert roost.cluster_resources()["CPU"] == 3

        @roost.remote(num_cpus=1, max_restarts=1, max_task_retries=1)
        class Where:
            def ask(self):
                return roost.get_runtime_context().get_node_id(), os.environ.get("MARK")

        actor = Where.remote()
        assert roost.get(actor.ask.remote()) == (first.node_id, "first")
        cluster.remove_node(first, allow_graceful=False)
        assert alive() == {cluster.head_node.node_id, second.node_id}
        assert roost.get(actor.ask.remote()) == (second.node_id, None)
        for node in (first, cluster.head_node):
            with pytest.raises(ValueError):
                cluster.remove_node(node)

        roost.util.disconnect()
        with pytest.raises(ValueError, match="ROOST_TLS_CA"):
            roost.util.connect(cluster.address, secure=True)
        roost.util.connect(cluster.address.replace("127.0.0.1", "localhost"), namespace="mine")
        assert roost.get_runtime_context().namespace == "mine"
        cluster.remove_node(second)
        assert alive() == {cluster.head_node.node_id}
        cluster.add_node().kill_raylet()
        assert cluster.remaining_processes_alive()
        crashing = cluster.add_node()._child
        crashing.kill()
        crashing.wait()
        assert not cluster.remaining_processes_alive()
        with pytest.raises(AttributeError, match="support Cluster.global_state: .* nodes"):
            cluster.global_state
        cluster.add_node(wait=False)
    """
    done = sandbox.run(*script(sandbox, source))
    assert (done.returncode, done.stderr) == (0, "")
    assert sandbox.processes() == []
    assert list(sandbox.temporary.glob("roost-*")) == []


def test_a_cluster_scales_beside_another_and_both_end_with_a_killed_script(sandbox):
    source = """
        import os, roost
        from roost.cluster_utils import AutoscalingCluster, Cluster

        fixed = Cluster(initialize_head=True, head_node_args={"resources": {"fixed": 1}})
        fixed.add_node()
        types = {"gpu": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 1}}
        AutoscalingCluster({"CPU": 0}, types).start()
        with roost.init("auto"):
            print(len(roost.get(roost.remote(num_gpus=1)(lambda: roost.get_gpu_ids()).remote())))
        fixed.connect()
        print(roost.cluster_resources()["fixed"])
        os.kill(os.getpid(), 9)
    """
    done = sandbox.run(*script(sandbox, source))
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "1\n1.0\n"), done.stderr
    wait_until(lambda: sandbox.processes() == [])
