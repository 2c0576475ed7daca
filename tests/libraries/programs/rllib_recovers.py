"""RLlib: PPO samples on two nodes, and goes on when one of them is lost."""

import ray
from cluster import kill_node, wait_until
from ray.rllib.algorithms.ppo import PPOConfig

STEPS = 128

ray.init()
algorithm = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=2, num_cpus_per_env_runner=2)
    .fault_tolerance(delay_between_env_runner_restarts_s=0)
    .training(train_batch_size_per_learner=STEPS, minibatch_size=STEPS, num_epochs=1)
    .build_algo()
)


def runner_nodes():
    where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
    return set(algorithm.env_runner_group.foreach_env_runner(where, local_env_runner=False))


def samples_on_two_nodes_without(lost):
    algorithm.train()
    nodes = runner_nodes()
    return len(nodes) == 2 and lost not in nodes


assert algorithm.train()["num_env_steps_sampled_lifetime"] == STEPS
lost, _ = runner_nodes()
kill_node(lost)
wait_until(lambda: samples_on_two_nodes_without(lost), timeout_s=200)
assert algorithm.train()["num_env_steps_sampled_lifetime"] >= 3 * STEPS
algorithm.stop()
