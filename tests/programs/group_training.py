"""One trainer on each node of a placement group, whose loading tasks stay inside the group."""

import ray
from ray.util.placement_group import (
    get_current_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_cpus=1)
def load(rank):
    return [rank, rank + 10], get_current_placement_group()


@ray.remote(num_cpus=1, num_gpus=1)
class Trainer:
    def __init__(self, rank):
        self.rank = rank

    def step(self):
        shard, group = ray.get(load.remote(self.rank))
        return sum(shard), group == get_current_placement_group(), len(ray.get_gpu_ids())

    def node(self):
        return ray.get_runtime_context().get_node_id()


ray.init()
group = placement_group([{"CPU": 2, "GPU": 1}] * 2, strategy="STRICT_SPREAD", name="train")
ray.get(group.ready())
print(placement_group_table(group)["state"], group.bundle_count, group.bundle_specs[0]["GPU"])
trainers = [
    Trainer.options(
        scheduling_strategy=PlacementGroupSchedulingStrategy(
            placement_group=ray.util.get_placement_group("train"),
            placement_group_bundle_index=rank,
            placement_group_capture_child_tasks=True,
        )
    ).remote(rank)
    for rank in range(2)
]
print("steps:", ray.get([trainer.step.remote() for trainer in trainers]))
print("nodes:", len(set(ray.get([trainer.node.remote() for trainer in trainers]))))

remove_placement_group(group)
try:
    while True:
        ray.get(trainers[0].node.remote())
except ray.exceptions.RayActorError:
    print("the trainers ended with the group")
