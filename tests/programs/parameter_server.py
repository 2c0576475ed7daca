"""Linear regression: workers send gradients to one actor, which holds the weights."""

import numpy as np
import ray

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])


@ray.remote
class Server:
    def __init__(self):
        self.weights = np.zeros(3)

    def step(self, *gradients):
        if gradients:
            self.weights = self.weights - 0.3 * np.mean(gradients, axis=0)
        return self.weights


@ray.remote(num_cpus=1)
class Worker:
    def __init__(self, seed):
        self.inputs = np.random.default_rng(seed).normal(size=(200, 3))
        self.targets = self.inputs @ TRUE_WEIGHTS

    def gradient(self, weights):
        return self.inputs.T @ (self.inputs @ weights - self.targets) / len(self.targets)


ray.init(ignore_reinit_error=True)
server, workers = Server.remote(), [Worker.remote(seed) for seed in range(2)]
weights = server.step.remote()
for _ in range(50):
    weights = server.step.remote(*[worker.gradient.remote(weights) for worker in workers])
print("in step:", ray.get(weights).round(3).tolist())

server = Server.remote()
working = {worker.gradient.remote(server.step.remote()): worker for worker in workers}
for _ in range(120):
    (gradient,), _ = ray.wait(list(working))
    worker, weights = working.pop(gradient), server.step.remote(gradient)
    working[worker.gradient.remote(weights)] = worker
print("out of step:", ray.get(weights).round(3).tolist())
