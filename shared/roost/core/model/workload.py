"""The entries of a workload: one burst of imagined demand, for which `roost plan` makes a plan.

Earlier entries count as older.
"""

from typing import NamedTuple

from roost.core.model.shapes import Shape, Strategy

# The most bundles in a workload, counting every copy of every group.
MAX_WORKLOAD_BUNDLES = 100_000


class WorkloadTasks(NamedTuple):
    """A number of tasks or actors with one shape."""

    name: str
    shape: Shape
    times: int = 1


class WorkloadGroups(NamedTuple):
    """A number of copies of one placement group."""

    name: str
    bundles: tuple[Shape, ...]
    strategy: Strategy = Strategy.PACK
    times: int = 1
