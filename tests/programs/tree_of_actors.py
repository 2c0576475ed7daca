"""A supervisor makes its own workers, replaces one that dies, and takes them with it."""

import os
import time

import ray
from ray.exceptions import RayActorError


@ray.remote
class Trainer:
    def __init__(self, rate):
        if rate < 0:
            raise ValueError("the rate is negative")
        self.rate = rate

    def fit(self, epochs):
        return self.rate * epochs

    def crash(self):
        os._exit(1)


@ray.remote
class Supervisor:
    def __init__(self, rates):
        self.trainers = {rate: self.hire(rate) for rate in rates}

    def hire(self, rate, suffix=""):
        return Trainer.options(name=f"trainer-{rate}{suffix}").remote(rate)

    def sabotage(self, rate):
        self.trainers[rate].crash.remote()

    def fit(self, epochs):
        scores = {}
        for rate, trainer in self.trainers.items():
            try:
                scores[rate] = ray.get(trainer.fit.remote(epochs))
            except RayActorError:
                self.trainers[rate] = self.hire(rate, "-again")
                scores[rate] = ray.get(self.trainers[rate].fit.remote(epochs))
        return scores


ray.init()
supervisor = Supervisor.remote([1, 2])
print(ray.get(supervisor.fit.remote(10)), sorted(ray.util.list_named_actors()))
supervisor.sabotage.remote(2)
print(ray.get(supervisor.fit.remote(20)), "trainer-2-again" in ray.util.list_named_actors())

del supervisor
while ray.util.list_named_actors():
    time.sleep(0.05)
print("the trainers ended with their supervisor")

broken = Trainer.remote(-1)
try:
    ray.get(broken.fit.remote(1))
except RayActorError as error:
    print("its constructor failed:", error.actor_init_failed, "the rate is negative" in str(error))
    print("the error names the actor:", error.actor_id == broken._actor_id.hex())
