"""Settings of Serve that are objects of their own."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from roost.sdk.api.options import check_unknown
from roost.serve._enums import TextEnum
from roost.serve._http.options import HTTPOptions
from roost.serve._numbers import checked_count, checked_number

__all__ = ["AggregationFunction", "AutoscalingConfig", "HTTPOptions", "ProxyLocation"]

_UNSUPPORTED = frozenset(
    {"policy", "smoothing_factor", "upscale_smoothing_factor", "downscale_smoothing_factor"}
    | {"target_num_ongoing_requests_per_replica"}
)


class ProxyLocation(TextEnum):
    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class AggregationFunction(TextEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@dataclass(frozen=True, init=False)
class AutoscalingConfig:
    """Keeps one replica for each `target_ongoing_requests`, counting those that are queued."""

    min_replicas: int = 1
    initial_replicas: int | None = None
    max_replicas: int = 1
    target_ongoing_requests: float = 2
    metrics_interval_s: float = 10
    look_back_period_s: float = 30
    aggregation_function: str = AggregationFunction.MEAN
    upscale_delay_s: float = 30
    downscale_delay_s: float = 600
    downscale_to_zero_delay_s: float | None = None
    upscaling_factor: float = 1
    downscaling_factor: float = 1

    def __init__(self, **given: Any) -> None:
        known = [field.name for field in dataclasses.fields(self)]
        for name, value in given.items():
            if name not in known:
                check_unknown(name, value, known, _UNSUPPORTED, ValueError)
            elif value is not None:
                vars(self)[name] = _checked(name, value)
        least, initial, most = self.min_replicas, self.initial_replicas, self.max_replicas
        if most < least:
            raise ValueError(f"max_replicas ({most}) is below min_replicas ({least})")
        if initial is not None and not least <= initial <= most:
            raise ValueError(f"initial_replicas is {initial}; it must be from {least} to {most}")


def _checked(name: str, value: Any) -> Any:
    if name.endswith("_replicas"):
        return checked_count(name, value, least=int(name == "max_replicas"))
    if name != "aggregation_function":
        return checked_number(name, value, zero=name.endswith("_delay_s"))
    if value not in list(AggregationFunction):
        raise ValueError(f"{name} is {value!r}; it must be 'mean', 'max' or 'min'")
    return AggregationFunction(value)


def __dir__() -> list[str]:
    return __all__
