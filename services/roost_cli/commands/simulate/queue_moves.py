"""Applies `--queue JOB=QUEUE`, which runs the jobs of an export or a workload in other queues."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import listed
from roost.core.model.spec import DEFAULT_QUEUE
from roost.core.model.workload import WorkloadJob
from roost_cli.output.messages import warn


class QueueMoves:
    """Each JOB is a name, an id or a pattern such as `train*`. The first that matches counts."""

    def __init__(self, options: Sequence[str], queues: Collection[str]) -> None:
        self._queues, self._moves = queues, dict[str, str]()
        self._matched: set[str] = set()
        self._names: set[str] = set()
        self._missing_queues: set[str] = set()
        for option in options:
            pattern, _, queue = (part.strip() for part in option.rpartition("="))
            if not (pattern and queue):
                raise InvalidInput(f"--queue takes JOB=QUEUE, as in 'train*=prod', not {option!r}")
            if queue not in queues:
                known = listed(sorted(queues))
                raise InvalidInput(f"there is no queue {queue}: the cluster has {known}")
            if self._moves.setdefault(pattern, queue) != queue:
                raise InvalidInput(f"--queue gives {pattern} two queues, and a job has only one")

    def moved(self, job: WorkloadJob) -> WorkloadJob:
        """Return a job in its new queue, or else in its own if the cluster has that."""
        self._names.add(job.name)
        matching = [
            pattern
            for pattern in self._moves
            if pattern in (job.name, job.id) or fnmatchcase(job.name, pattern)
        ]
        self._matched.update(matching)
        if matching:
            return job._replace(queue=self._moves[matching[0]])
        if job.queue in self._queues:
            return job
        self._missing_queues.add(job.queue)
        return job._replace(queue=DEFAULT_QUEUE)

    def check(self) -> None:
        """Once every job has been moved, raise for an option that matched none."""
        if unmatched := [pattern for pattern in self._moves if pattern not in self._matched]:
            jobs = f"the jobs are {listed(sorted(self._names))}" if self._names else "there is none"
            raise InvalidInput(f"--queue: no job matches {unmatched[0]}: {jobs}")
        if missing := sorted(self._missing_queues):
            warn(f"the cluster has no queue {listed(missing)}, so that work runs in default")
