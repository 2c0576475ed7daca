"""Modin picks Ray as its engine, connects by itself, and groups a frame on a worker."""

import importlib.metadata
import os

import ray

assert importlib.metadata.version("ray") == ray.__version__
# Modin sizes its partitions by the CPUs that are there, so it needs a node.
with ray.init():
    ray.get(ray.remote(lambda: None).remote())
os.environ["MODIN_RAY_CLUSTER"] = "1"

import modin.config  # noqa: E402
import modin.pandas as pd  # noqa: E402

sales = pd.DataFrame({"shop": ["north", "south"] * 50, "amount": range(100)})
totals = sales.groupby("shop")["amount"].sum()
assert totals.to_dict() == {"north": 2450, "south": 2500}
assert modin.config.Engine.get() == "Ray" and ray.is_initialized()
