"""Clusters of several nodes on this machine, for tests. They run the same services as any other.

Each is a throwaway cluster, so it ends with the script at the latest, even after `kill -9`.
"""

import atexit
import json
import os
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roost import protocol as p
from roost._unsupported import refuse_member
from roost.config.files.cluster import read_cluster
from roost.local_cluster import log_files, process_records, services
from roost.local_cluster.supervisor_process import START_TIMEOUT_S, SupervisorOptions
from roost.local_cluster.teardown import GRACE_S
from roost.sdk.api import node_pins, options
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client.runtime import process
from roost.sdk.driver import lifecycle
from roost.sdk.driver.dashboard_options import DashboardOptions
from roost.sdk.driver.head_options import HeadOptions
from roost.sdk.driver.throwaway_cluster import ThrowawayCluster
from roost.system.failure_summary import read_log_tail, summarize_failure
from roost.system.ids import new_id
from roost.v1 import status_pb2

__all__ = ["AutoscalingCluster", "Cluster", "ClusterNode", "cluster_not_supported"]

# Test suites skip on this. Ray sets it on Windows, where Roost does not run.
cluster_not_supported = False

# The arguments of `add_node` with their defaults, in the order that `HeadOptions` takes them.
_NODE_DEFAULTS = {
    "num_cpus": 1,
    "num_gpus": 0,
    "resources": None,
    "labels": None,
    "object_store_memory": 150 * 2**20,
    "object_spilling_directory": None,
    "memory": None,
    "node_ip_address": None,
    "temp_dir": None,
}
_DASHBOARD_ARGUMENTS = ("include_dashboard", "dashboard_host", "dashboard_port")
# Ray's head has a port for nodes and another for remote drivers. Roost's one port serves both.
_PORT_ARGUMENTS = ("ray_client_server_port", "gcs_server_port")
_ARGUMENTS = (*_NODE_DEFAULTS, *_DASHBOARD_ARGUMENTS, *_PORT_ARGUMENTS, "env_vars")
_UNSUPPORTED = frozenset({"_system_config", "node_name"})
_POLL_S = 0.02


class ClusterNode:
    """One node of a `Cluster`, as `add_node` returns it."""

    def __init__(self, cluster: ThrowawayCluster, log_name: str, child: Any = None) -> None:
        """Internal: use `Cluster.add_node`. The head has no `child`, as its supervisor runs it."""
        self._cluster, self._log_name = cluster, log_name
        self._child: subprocess.Popen[bytes] | None = child
        self._joined: status_pb2.Node | None = None
        self._was_ended = False
        # As in Ray, these are the cluster's address and not the node's.
        self.address = self.gcs_address = cluster.address
        self.node_ip_address = node_pins.host_and_port(cluster.address)[0]

    @property
    def node_id(self) -> str:
        """The node's id, as in `nodes()`. It waits for a node that has yet to join."""
        return self._wait_until_joined().id

    unique_id = node_id

    def kill_raylet(self) -> None:
        """Kill the node's raylet, as a crash would. Its workers end with it."""
        self._end(is_graceful=False)

    if not TYPE_CHECKING:
        __getattr__ = refuse_member

    def _is(self, listed: status_pb2.Node) -> bool:
        return listed.head if self._child is None else listed.pid == self._child.pid

    def _runs(self) -> bool:
        if self._child:
            return self._child.poll() is None
        return process_records.identify(services.RAYLET, self._wait_until_joined().pid) is not None

    def _wait_until_joined(self) -> status_pb2.Node:
        """Return the node as the cluster lists it. Raises RuntimeError if its raylet exits."""

        def has_joined(alive: Sequence[status_pb2.Node]) -> bool:
            self._joined = next(filter(self._is, alive), None)
            if self._joined is None and self._child and self._child.poll() is not None:
                log = read_log_tail(log_files.path_of(self._cluster.state_dir, self._log_name))
                cause = summarize_failure(log) or "its raylet exited"
                raise RuntimeError(f"the node did not start: {cause}")
            return self._joined is not None

        while self._joined is None:
            _wait_for(self._cluster, has_joined, START_TIMEOUT_S, "the node did not join")
        return self._joined

    def _end(self, is_graceful: bool) -> None:
        """End a worker node's processes, and wait until the cluster counts it as dead."""
        if self._child is None:
            raise ValueError("a cluster cannot outlive its head: call the cluster's shutdown()")
        self._was_ended = True
        if self._child.poll() is None and (
            raylet := process_records.identify(services.RAYLET, self._child.pid)
        ):
            descendants = raylet.descendants()
            if not is_graceful:
                raylet.signal(signal.SIGKILL)
            process_records.stop([raylet], GRACE_S)
            # The fork server outlives a killed raylet for a moment, to remove the node's files.
            process_records.wait(descendants, GRACE_S)
            process_records.stop(descendants, grace_s=0)
        self._child.wait()
        _wait_for(
            self._cluster,
            lambda alive: not any(map(self._is, alive)),
            START_TIMEOUT_S,
            "the cluster did not notice the node's end",
        )


class Cluster:
    """A cluster whose nodes a test adds and removes. The first node is its head."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: dict[str, Any] | None = None,
        shutdown_at_exit: bool = True,
    ) -> None:
        """With `initialize_head`, add a node with `head_node_args`. With `connect`, join too."""
        if connect and not initialize_head:
            raise RuntimeError("connect=True needs initialize_head=True")
        if not shutdown_at_exit:
            warnings.warn("a Cluster always ends with its script", stacklevel=2)
        self.head_node: ClusterNode | None = None
        self.worker_nodes: set[ClusterNode] = set()
        self.connected = False
        if initialize_head:
            self.add_node(**head_node_args or {})
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        """What to give `init`, or None while the cluster has no head."""
        return self.head_node.address if self.head_node else None

    gcs_address = address

    def connect(self, namespace: str | None = None) -> None:
        """Make this process a driver of the cluster, unless it has called `init` already."""
        lifecycle.init(self._running().address, namespace=namespace, ignore_reinit_error=True)
        self.connected = True

    def add_node(self, wait: bool = True, **node_args: Any) -> ClusterNode:
        """Start a node, by default with 1 CPU, and with `wait` return once it has joined.

        It takes `init`'s arguments for a new cluster, without their leading underscores, and
        `env_vars`. Those for the dashboard and the port concern only the head.
        """
        given = {name: value for name, value in node_args.items() if value is not None}
        with plain_errors():
            for name in given.keys() - _ARGUMENTS:
                options.check_unknown(name, given[name], _ARGUMENTS, _UNSUPPORTED, TypeError)
            offer = HeadOptions(*(given.get(*each) for each in _NODE_DEFAULTS.items()))
        variables = given.get("env_vars", {})
        if self.head_node is None:
            dashboard = DashboardOptions(*map(given.get, _DASHBOARD_ARGUMENTS))
            chosen = SupervisorOptions(
                head_port=int(next(filter(None, map(given.get, _PORT_ARGUMENTS)), 0)),
                dashboard_host=dashboard.host,
                dashboard_port=dashboard.port,
                head_flags=offer.flags,
            )
            cluster = ThrowawayCluster(chosen, offer.temp_dir, variables=variables)
            node = self.head_node = ClusterNode(cluster, "head")
            _shut_down_at_exit(self.shutdown)
        else:
            node = _start_worker_node(self._running(), offer, variables)
        if wait:
            node._wait_until_joined()
        if node is not self.head_node:
            self.worker_nodes.add(node)
        return node

    def remove_node(self, node: ClusterNode, allow_graceful: bool = True) -> None:
        """End a node with all that runs on it, and return once the cluster counts it as dead.

        The node is not drained. Without `allow_graceful` it is killed, as in a crash. Removing the
        head ends the cluster, and raises ValueError while this process is its driver.
        """
        if node is self.head_node:
            if _is_driver_of(node._cluster):
                raise ValueError("this process is a driver on that node: call shutdown() first")
            self.shutdown()
        elif node in self.worker_nodes:
            node._end(allow_graceful)
            self.worker_nodes.remove(node)
        else:
            raise ValueError(f"{node!r} is not a node of this cluster")

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Wait until as many nodes are alive as this object has, or raise TimeoutError."""
        count = len(self.list_all_nodes())
        problem = f"the number of live nodes did not become {count}"
        _wait_for(self._running(), lambda alive: len(alive) == count, timeout, problem)

    def list_all_nodes(self) -> list[ClusterNode]:
        """Return the nodes that were added and not removed, with the head first."""
        return [self.head_node, *self.worker_nodes] if self.head_node else []

    def remaining_processes_alive(self) -> bool:
        """True unless some node's raylet has ended, other than by `kill_raylet`."""
        return all(node._was_ended or node._runs() for node in self.list_all_nodes())

    def shutdown(self) -> None:
        """End the cluster, and this process's job if that runs there."""
        head, workers = self.head_node, self.worker_nodes
        self.head_node, self.worker_nodes, self.connected = None, set(), False
        if head:
            _stop(head._cluster)
        # The supervisor has ended the raylets, but only their parent can collect them.
        for child in filter(None, (node._child for node in workers)):
            child.kill()
            child.wait()

    if not TYPE_CHECKING:
        __getattr__ = refuse_member

    def _running(self) -> ThrowawayCluster:
        if self.head_node is None:
            raise RuntimeError("the cluster has no head: call add_node() first")
        return self.head_node._cluster


class AutoscalingCluster:
    """A cluster whose autoscaler starts nodes of the given types, as local processes."""

    def __init__(
        self,
        head_resources: dict[str, float],
        worker_node_types: dict[str, Any],
        autoscaler_v2: bool = False,
        **config_kwargs: Any,
    ) -> None:
        """`worker_node_types` and `config_kwargs` are parts of a launcher file.

        Roost has one autoscaler, whatever `autoscaler_v2` is.
        """
        head = {"resources": head_resources, "max_workers": 0}
        config = {
            "max_workers": 8,
            "idle_timeout_minutes": 0.1,
            "head_node_type": "ray.head.default",
            "available_node_types": worker_node_types | {"ray.head.default": head},
            **config_kwargs,
            "provider": config_kwargs.get("provider", {}) | {"type": "fake_multinode"},
        }
        with plain_errors():
            self._spec = read_cluster(json.dumps(config).encode(), "AutoscalingCluster").spec
        self._cluster: ThrowawayCluster | None = None

    def start(self, *, override_env: Mapping[str, str] | None = None) -> None:
        """Start the head, with these further environment variables. `init("auto")` joins it."""
        self.shutdown()
        self._cluster = ThrowawayCluster(SupervisorOptions(), None, self._spec, override_env)
        _shut_down_at_exit(self.shutdown)

    def shutdown(self) -> None:
        """End the cluster, and this process's job if that runs there."""
        cluster, self._cluster = self._cluster, None
        if cluster:
            _stop(cluster)


def _start_worker_node(
    cluster: ThrowawayCluster, offer: HeadOptions, variables: Mapping[str, str]
) -> ClusterNode:
    """Start a raylet, and record it so that the supervisor ends it with the cluster."""
    environment = services.environment(cluster.state_dir) | dict(variables)
    if offer.temp_dir:
        environment["TMPDIR"] = offer.temp_dir
    log_name = f"node-{new_id()}"
    with log_files.path_of(cluster.state_dir, log_name).open("ab") as log:
        child = subprocess.Popen(
            services.command(services.RAYLET, f"--address={cluster.address}", *offer.flags),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    process_records.record(cluster.state_dir, services.RAYLET, child.pid)
    return ClusterNode(cluster, log_name, child)


def _wait_for(
    cluster: ThrowawayCluster,
    condition: Callable[[Sequence[status_pb2.Node]], bool],
    timeout_s: float,
    problem: str,
) -> None:
    """Wait until the condition holds for the live nodes, or raise TimeoutError with `problem`.

    It asks the public API, since this process may be no driver, or another cluster's.
    """
    import grpc

    from roost.core.model.states import NodeState
    from roost.rpc.channels import open_channel, token_metadata
    from roost.v1.control_plane_pb2 import GetStatusRequest
    from roost.v1.control_plane_pb2_grpc import ControlPlaneStub

    deadline_s, metadata = time.monotonic() + timeout_s, token_metadata(cluster.token)
    with open_channel(cluster.address, cluster.state_dir) as channel:
        get_status = ControlPlaneStub(channel).GetStatus
        while True:
            try:
                status = get_status(GetStatusRequest(), metadata=metadata, timeout=GRACE_S)
            except grpc.RpcError:
                pass  # The supervisor is starting a service again.
            else:
                if condition([node for node in status.nodes if node.state != NodeState.DEAD]):
                    return
            if time.monotonic() >= deadline_s:
                raise TimeoutError(f"{problem} within {timeout_s:g} s")
            time.sleep(_POLL_S)


def _is_driver_of(cluster: ThrowawayCluster) -> bool:
    return process.session is not None and p.address_of(process.session.home) == cluster.address


def _stop(cluster: ThrowawayCluster) -> None:
    try:
        if _is_driver_of(cluster):
            lifecycle.shutdown()
    finally:
        cluster.stop()


def _shut_down_at_exit(shutdown: Callable[[], None]) -> None:
    """Have the script wait for the cluster's end when it exits. A forked child leaves it alone."""
    pid = os.getpid()
    atexit.register(lambda: shutdown() if os.getpid() == pid else None)


def __dir__() -> list[str]:
    return __all__
