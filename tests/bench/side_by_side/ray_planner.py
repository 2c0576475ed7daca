"""One round of Ray's autoscaler v2: the call that its reconciler makes. It takes no prices."""

import time
from collections import Counter

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import NodeState, NodeStatus, ResourceRequestByCount
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind

from tests.bench.side_by_side.problems import MAX_WORKERS, OFFERS, Plan


def plan(problem):
    node_types = {n: NodeTypeConfig(n, 0, MAX_WORKERS, resources=r) for n, r in OFFERS.items()}
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=node_types,
        current_instances=[_instance(f"n{n}", node) for n, node in enumerate(problem.nodes)],
        resource_requests=[
            ResourceRequestByCount(request={"resources_bundle": shape}, count=count)
            for shape, count in problem.demands
        ],
    )
    started = time.perf_counter()
    reply = ResourceDemandScheduler().schedule(request)
    seconds = time.perf_counter() - started
    launched = Counter()
    for launch in reply.to_launch:
        launched[launch.instance_type] += launch.count
    return Plan(seconds, launched, len(reply.infeasible_resource_requests))


def _instance(id, node):
    state = NodeState(
        node_id=id.encode(),
        status=NodeStatus.RUNNING,
        ray_node_type_name=node.node_type,
        total_resources=OFFERS[node.node_type],
        available_resources=node.free,
    )
    record = Instance(
        instance_id=id,
        node_id=id,
        status=Instance.RAY_RUNNING,
        node_kind=NodeKind.WORKER,
        instance_type=node.node_type,
    )
    return AutoscalerInstance(cloud_instance_id=id, ray_node=state, im_instance=record)
