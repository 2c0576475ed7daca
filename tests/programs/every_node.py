"""One task on each node, chosen by id, by label, and by the head's own resource."""

import ray
from ray.util.scheduling_strategies import (
    In,
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
)

NO_SUCH_NODE = "ab" * 28


@ray.remote(num_cpus=0)
def zone():
    return ray.get_runtime_context().get_node_labels().get("zone", "head")


@ray.remote
class Agent:
    def ping(self):
        return "pong"


def pinned(target, node_id, soft=False):
    return target.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=soft))


ray.init(address="auto")
nodes = [node for node in ray.nodes() if node["Alive"]]
print("by id:", sorted(ray.get([pinned(zone, node["NodeID"]).remote() for node in nodes])))
print("by selector:", ray.get(zone.options(label_selector={"zone": "b"}).remote()))
in_a = NodeLabelSchedulingStrategy({"zone": In("a")})
print("by label strategy:", ray.get(zone.options(scheduling_strategy=in_a).remote()))
print("heads:", sum("node:__internal_head__" in node["Resources"] for node in nodes))
print("by resource:", ray.get(zone.options(resources={"node:__internal_head__": 0.01}).remote()))

print("a soft pin moves:", ray.get(pinned(Agent, NO_SUCH_NODE, soft=True).remote().ping.remote()))
for ref in pinned(zone, NO_SUCH_NODE).remote(), pinned(Agent, NO_SUCH_NODE).remote().ping.remote():
    try:
        ray.get(ref)
    except ray.exceptions.RayError as error:
        print("a hard pin fails:", type(error).__name__)
