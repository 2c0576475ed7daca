"""Counters, gauges and histograms of your own, as in `ray.util.metrics`.

The dashboard serves them at /metrics, with `ray_` before each name.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from roost.metrics.table import WORKER_LABEL, MetricFamily, MetricKind
from roost.protocol.wire import printable
from roost.sdk.inspection.metric_buffer import metric_buffer

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

_MAX_LABEL_CHARACTERS = 200
_MAX_DESCRIPTION_CHARACTERS = 500


class Metric:
    """The base of the three kinds of metric. Each value needs a tag for every one of `tag_keys`."""

    _kind = MetricKind.GAUGE

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        tag_keys = tag_keys or ()
        if not name:
            raise ValueError("a metric needs a name")
        if not isinstance(tag_keys, tuple) or not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"tag_keys of {name} must be a tuple of strings, not {tag_keys!r}")
        self._name, self._description, self._tag_keys = name, description, tag_keys
        self._default_tags: dict[str, str] = {}
        self._keys_by_label = {_label_name(key): key for key in sorted(tag_keys)}
        self._family: MetricFamily | None = None
        if not re.fullmatch("[a-zA-Z_:][a-zA-Z0-9_:]*", name):
            rule = "has only letters, digits and underscores, and starts with no digit"
            warnings.warn(f"the metric {name!r} is dropped: a name {rule}", stacklevel=2)
            return
        exported = f"ray_{name}".replace(":", "_")
        if self._kind is MetricKind.COUNTER:
            exported = f"{exported.removesuffix('_total')}_total"
        help_text = printable(str(description or "")[:_MAX_DESCRIPTION_CHARACTERS])
        self._family = MetricFamily(exported, self._kind, help_text, self._bounds())

    @property
    def info(self) -> dict[str, Any]:
        """The metric's name, description, tag keys and default tags."""
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self, default_tags: dict[str, str]) -> Self:
        """Set the tags that a value has unless it is given others. Returns this metric."""
        for key, value in default_tags.items():
            if key not in self._tag_keys:
                raise ValueError(f"{key!r} is not among the tag_keys of {self._name}")
            self._check_tag(key, value)
        self._default_tags = default_tags
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._name, self._description, self._tag_keys
        return type(self), arguments, {"_default_tags": self._default_tags}

    def _bounds(self) -> tuple[float, ...]:
        return ()

    def _tags_of_context(self) -> Mapping[str, str]:
        """Return the tags that each value gets unasked, by their labels' names."""
        return {}

    def _record(self, value: float, tags: Mapping[str, str] | None) -> None:
        """Record a value. A tag that is not among the keys is ignored, as in Ray."""
        if not isinstance(value, int | float):
            raise TypeError(f"a value of {self._name} must be an int or a float, not {value!r}")
        if self._family is None:
            return
        labels = dict(self._tags_of_context())
        for label, key in self._keys_by_label.items():
            text = (
                tags[key] if tags and key in tags else self._default_tags.get(key, labels.get(key))
            )
            if text is None and not (tags and key in tags):
                raise ValueError(f"{self._name} needs a value for its tag {key!r}")
            labels[label] = printable(self._check_tag(key, text)[:_MAX_LABEL_CHARACTERS])
        # One such value would spoil a sum for good.
        if self._kind is MetricKind.GAUGE or math.isfinite(value):
            # To Prometheus, an empty label is the same as none.
            given = tuple(sorted(pair for pair in labels.items() if pair[1]))
            metric_buffer.record(self._family, given, float(value), is_due=True)

    def _check_tag(self, key: str, value: object) -> str:
        if not isinstance(value, str):
            raise TypeError(f"the tag {key!r} of {self._name} must be a str, not {value!r}")
        return value


class Counter(Metric):
    """A total that only rises. It is summed over all processes, and outlives them."""

    _kind = MetricKind.COUNTER

    def inc(self, value: float = 1.0, tags: dict[str, str] | None = None) -> None:
        """Add a value, which must be above 0."""
        if isinstance(value, int | float) and value <= 0:
            raise ValueError(f"{self._name} can only rise, so a value must be above 0, not {value}")
        self._record(value, tags)


class Gauge(Metric):
    """A value that rises and falls. Each process has its own series, which ends soon after it."""

    def set(self, value: float | None, tags: dict[str, str] | None = None) -> None:
        """Replace the value. None leaves it as it is."""
        if value is not None:
            self._record(value, tags)


class Histogram(Metric):
    """Counts of values by the `boundaries` that they do not exceed, summed over all processes."""

    _kind = MetricKind.HISTOGRAM

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        if boundaries is None or len(boundaries) == 0 or not all(x > 0 for x in boundaries):
            raise ValueError(f"{name} needs boundaries above 0, as in [0.1, 1], not {boundaries!r}")
        self.boundaries = boundaries
        super().__init__(name, description, tag_keys)

    @property
    def info(self) -> dict[str, Any]:
        """The metric's name, description, tag keys, default tags and boundaries."""
        return super().info | {"boundaries": self.boundaries}

    def observe(self, value: float, tags: dict[str, str] | None = None) -> None:
        """Count one value."""
        self._record(value, tags)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._name, self._description, self.boundaries, self._tag_keys
        return type(self), arguments, {"_default_tags": self._default_tags}

    def _bounds(self) -> tuple[float, ...]:
        return tuple(sorted({float(each) for each in self.boundaries} - {math.inf}))


def _label_name(key: str) -> str:
    """Return a tag's key as a label that Prometheus accepts, and that has no meaning of its own."""
    name = re.sub("[^a-zA-Z0-9_]", "_", key)
    is_usable = re.match("[a-zA-Z]|_[^_]", name) and name not in ("le", "quantile", WORKER_LABEL)
    return name if is_usable else f"tag_{name}"


def __dir__() -> list[str]:
    return __all__
