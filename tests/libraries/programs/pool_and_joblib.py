"""`multiprocessing.Pool` and joblib, from a head with no workers."""

import os

import joblib
import ray
from ray.util.joblib import register_ray
from ray.util.multiprocessing import Pool


def square(n):
    return n * n


def where(_):
    return ray.get_runtime_context().get_node_id(), os.getpid()


ray.get(ray.remote(where).remote(0))
with Pool(2) as pool:
    assert pool.map(square, range(50)) == [n * n for n in range(50)]

register_ray()
with joblib.parallel_backend("ray", n_jobs=2):
    assert joblib.Parallel()(map(joblib.delayed(square), range(9))) == [n * n for n in range(9)]
