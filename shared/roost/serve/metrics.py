"""The metrics of `roost.util.metrics`, with the tags of the replica that records them.

A value gets `application`, `deployment` and `replica`. If `route` is among the tag keys and is not
given, it is the route prefix of the request.
"""

from collections.abc import Mapping

from roost.serve import context
from roost.serve._common import request_metrics
from roost.util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]


class _ReplicaMetric(metrics.Metric):
    """A metric that takes tags from the replica. Outside any replica it gets none."""

    def _tags_of_context(self) -> Mapping[str, str]:
        _, _, route = request_metrics.current.get()
        tags = {"route": route} if "route" in self._tag_keys else {}
        if replica := context._current:
            tags["application"], tags["deployment"] = replica.app_name, replica.deployment
            tags["replica"] = replica.replica_tag
        return tags


class Counter(_ReplicaMetric, metrics.Counter):
    """A total that only rises, for each replica."""


class Gauge(_ReplicaMetric, metrics.Gauge):
    """A value that rises and falls, for each replica."""


class Histogram(_ReplicaMetric, metrics.Histogram):
    """Counts of values by the boundaries that they do not exceed, for each replica."""


def __dir__() -> list[str]:
    return __all__
