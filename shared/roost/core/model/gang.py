"""Works out what a cluster's pods must reserve together from a gang scheduler on Kubernetes.

The number of members and their resources are sums over the same counts of pods, so they agree.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from roost.core.model.spec import MAX_WORKERS, ClusterSpec


class Totals(NamedTuple):
    """The pods of the head and some workers, and their resources in units, by Kubernetes' names."""

    # Pods of each node type, the head's included.
    pods: dict[str, int]
    resources: dict[str, int]

    @property
    def members(self) -> int:
        return min(sum(self.pods.values()), MAX_WORKERS)


class Gang(NamedTuple):
    """A cluster's totals at its minimum, maximum and desired sizes, and what it must reserve."""

    minimum: Totals
    maximum: Totals
    desired: Totals
    # What must be admitted together: the minimum, or with autoscaling off what is desired.
    reserved: Totals
    # A job's submitter. It starts only once the cluster is up, so it cannot be a member.
    submitter: Mapping[str, int]

    @property
    def min_member(self) -> int:
        return self.reserved.members

    @property
    def min_resources(self) -> dict[str, int]:
        return dict(sorted((Counter(self.reserved.resources) + Counter(self.submitter)).items()))


def gang_of(
    spec: ClusterSpec,
    requests: Mapping[str, Mapping[str, int]],
    submitter: Mapping[str, int] | None = None,
    outside: Mapping[str, int] | None = None,
) -> Gang:
    """Return a cluster's gang. `requests` has what one pod of each node type asks of Kubernetes.

    `outside` counts the pods of each type that run outside the gang. They are subtracted, or the
    gang would wait for them for ever.
    """
    # A suspended cluster has no head either, and reserves nothing.
    running = not spec.types[spec.head_type].suspended

    def totals(workers: Mapping[str, int]) -> Totals:
        pods = dict(workers)
        if running:
            pods[spec.head_type] += 1
        pods |= {name: max(pods[name] - count, 0) for name, count in (outside or {}).items()}
        resources: Counter[str] = Counter()
        for name, count in pods.items():
            resources.update({key: units * count for key, units in requests[name].items()})
        return Totals(pods, dict(sorted((+resources).items())))

    return Gang(
        minimum=totals({name: each.minimum for name, each in spec.ranges.items()}),
        maximum=totals({name: each.maximum for name, each in spec.ranges.items()}),
        desired=totals({name: each.initial for name, each in spec.ranges.items()}),
        reserved=totals({name: each.minimum for name, each in spec.bounds.items()}),
        submitter=submitter if submitter and running else {},
    )
