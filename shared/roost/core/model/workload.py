"""A workload: one burst of demand, whose order is its age."""

from typing import NamedTuple

from roost.core.model.shapes import Shape, Strategy

# In all the copies of all its groups.
MAX_WORKLOAD_BUNDLES = 100_000


class WorkloadTasks(NamedTuple):
    name: str
    shape: Shape
    times: int = 1


class WorkloadGroups(NamedTuple):
    name: str
    bundles: tuple[Shape, ...]
    strategy: Strategy = Strategy.PACK
    times: int = 1
