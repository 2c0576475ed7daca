"""The entries of a workload: imagined demand, for `roost plan` and `roost simulate`.

Earlier entries count as older.
"""

from typing import NamedTuple

from roost.core.model.shapes import Shape, Strategy

# The most bundles in a workload, counting every copy of every group.
MAX_WORKLOAD_BUNDLES = 100_000
# The most tasks and bundles in a simulation.
MAX_TIMED_RUNS = 200_000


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


class WorkloadJob(NamedTuple):
    """The job that some entries belong to. Only one that is read from a log has a cap or an id."""

    name: str
    queue: str
    cap: tuple[tuple[str, int], ...] = ()
    id: str = ""


class TimedEntry(NamedTuple):
    """An entry with its times, for a simulation."""

    work: WorkloadTasks | WorkloadGroups
    job: WorkloadJob
    at_ms: int = 0
    # How long each task or group runs, in the order of starting. None is for ever.
    durations_ms: tuple[int | None, ...] = (None,)
    # How long after `at_ms` whatever has not started is withdrawn.
    patience_ms: int | None = None
    priority: int = 0
    preemptible: bool = False
    # True if a run that was stopped goes on with the time that it had left.
    resumes: bool = False

    def duration_ms(self, number: int) -> int | None:
        """Return how long one task or group runs. The last duration stands for all later ones."""
        return self.durations_ms[min(number, len(self.durations_ms) - 1)]
