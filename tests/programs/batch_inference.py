"""A pool of actors shares one stored model, which none of them may change."""

import numpy as np
import ray
from ray.util import ActorPool


@ray.remote(num_cpus=0.5)
class Predictor:
    def __init__(self, model):
        self.model = model

    def predict(self, batch):
        return int((batch @ self.model).argmax(axis=1).sum())

    def can_change_model(self):
        return self.model.flags.writeable


def predict(actor, batch):
    return actor.predict.remote(batch)


ray.init(logging_level="ERROR", log_to_driver=False)
model = ray.put(np.eye(300))
batches = [np.eye(300)[start : start + 50] for start in range(0, 300, 50)]
pool = ActorPool([Predictor.remote(model) for _ in range(2)])
print("in order:", list(pool.map(predict, batches)))
print("in any order:", sorted(pool.map_unordered(predict, batches)))

pool.submit(predict, np.ones((2, 2)))
pool.submit(predict, batches[0])
print("an actor is free:", pool.has_free())
while pool.has_next():
    try:
        print("next:", pool.get_next())
    except ValueError:
        print("next: a batch of the wrong shape")
print("the model is writable:", ray.get(pool.pop_idle().can_change_model.remote()))
