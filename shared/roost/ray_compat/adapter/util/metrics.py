"""Application metrics. They accept values and drop them, as Roost exports only its own."""

from collections.abc import Sequence
from typing import Any, Self

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]

Tags = dict[str, str]


class Metric:
    """A metric's name, description and tags."""

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        self.info: dict[str, Any] = {
            "name": name,
            "description": description,
            "tag_keys": tag_keys or (),
            "default_tags": {},
        }

    def set_default_tags(self, default_tags: Tags) -> Self:
        self.info["default_tags"] = default_tags
        return self


class Counter(Metric):
    """A metric that only rises."""

    def inc(self, value: float = 1.0, tags: Tags | None = None) -> None:
        pass


class Gauge(Metric):
    """A metric that has its latest value."""

    def set(self, value: float | None, tags: Tags | None = None) -> None:
        pass


class Histogram(Metric):
    """A metric that counts values between boundaries."""

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        self.boundaries = self.info["boundaries"] = boundaries

    def observe(self, value: float, tags: Tags | None = None) -> None:
        pass
