"""The option objects of Serve: how a deployment autoscales, and how the HTTP proxy listens."""

import dataclasses
import inspect
import math
import os
from dataclasses import dataclass
from typing import Any

from roost.sdk.api.options import check_unknown, whole_number
from roost.serve._common.enums import TextEnum
from roost.serve._common.number_checks import checked_count, checked_number
from roost.state_dir.folder import LOOPBACK

__all__ = ["AggregationFunction", "AutoscalingConfig", "HTTPOptions", "ProxyLocation"]

_UNSUPPORTED_AUTOSCALING = frozenset(
    {"policy", "smoothing_factor", "upscale_smoothing_factor", "downscale_smoothing_factor"}
    | {"target_num_ongoing_requests_per_replica"}
)
# Ray's HTTPOptions has these, and Roost's takes only their empty values.
_UNSUPPORTED_HTTP = frozenset(
    {"middlewares", "num_cpus", "root_url"}
    | {"ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"}
)
_HOST_VARIABLE = "ROOST_SERVE_HOST"


class ProxyLocation(TextEnum):
    """Where `serve.start` runs the HTTP proxy. `EveryNode` warns, and acts as `HeadOnly`."""

    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class AggregationFunction(TextEnum):
    """How autoscaling combines the load that it has sampled over `look_back_period_s`."""

    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@dataclass(frozen=True, init=False)
class AutoscalingConfig:
    """How a deployment's number of replicas follows its load. Give the fields as keywords.

    The load is the number of ongoing and queued requests. Serve samples it every
    `metrics_interval_s` (and at least twice a second), and combines the samples of the last
    `look_back_period_s` with `aggregation_function`. It then aims at one replica for each
    `target_ongoing_requests`, from `min_replicas` to `max_replicas`. A new deployment starts with
    `initial_replicas`, or else with the minimum.

    The number changes once the load has called for that for `upscale_delay_s` or
    `downscale_delay_s`, and by the share of the gap that `upscaling_factor` or `downscaling_factor`
    gives. The last replica stops after `downscale_to_zero_delay_s`, if that is set. From zero, the
    first request starts a replica at once.
    """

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
                check_unknown(name, value, known, _UNSUPPORTED_AUTOSCALING, ValueError)
            elif value is not None:
                vars(self)[name] = _checked_autoscaling_option(name, value)
        minimum, initial, maximum = self.min_replicas, self.initial_replicas, self.max_replicas
        if maximum < minimum:
            raise ValueError(f"max_replicas ({maximum}) is below min_replicas ({minimum})")
        if initial is not None and not minimum <= initial <= maximum:
            raise ValueError(
                f"initial_replicas is {initial}; it must be from {minimum} to {maximum}"
            )


@dataclass(frozen=True, init=False)
class HTTPOptions:
    """Where the HTTP proxy listens, and its limits. Give it to `serve.start`.

    - `host`: an address of the head. The default is ROOST_SERVE_HOST, or else 127.0.0.1. None
      serves no HTTP, and so does `location="Disabled"`.
    - `port`: 0 takes any free one.
    - `root_path`: the prefix that a reverse proxy in front has stripped.
    - `request_timeout_s`: for a request's time in the queue and its response together.
    - `keep_alive_timeout_s`: for an idle connection.
    - `max_body_bytes`: for one request.
    - `max_queued_requests`: for each deployment that sets no bound of its own.
    """

    host: str | None
    port: int
    root_path: str
    request_timeout_s: float | None
    keep_alive_timeout_s: float
    max_body_bytes: int
    max_queued_requests: int

    def __init__(
        self,
        *,
        host: str | None = "",
        port: int = 8000,
        root_path: str = "",
        request_timeout_s: float | None = None,
        keep_alive_timeout_s: float = 90,
        max_body_bytes: int = 100 * 2**20,
        max_queued_requests: int = 1000,
        location: str | None = None,
        **others: Any,
    ) -> None:
        known = inspect.getfullargspec(HTTPOptions.__init__).kwonlyargs
        for name, value in others.items():
            check_unknown(name, value or None, known, _UNSUPPORTED_HTTP, TypeError)
        if not isinstance(host, str | None):
            raise TypeError(f"host must be a str such as {LOOPBACK!r}, not {host!r}")
        if host == "":
            host = os.environ.get(_HOST_VARIABLE, "").strip() or LOOPBACK
        if not isinstance(root_path, str) or root_path[:1] not in ("", "/"):
            raise ValueError(f"root_path must be empty or start with '/', not {root_path!r}")
        if not root_path.isascii():
            raise ValueError(f"root_path must be ASCII, not {root_path!r}")
        # To Ray, zero and below mean no limit.
        unlimited = (
            request_timeout_s is None or _finite_number("request_timeout_s", request_timeout_s) <= 0
        )
        keep_alive_s = _finite_number("keep_alive_timeout_s", keep_alive_timeout_s)
        vars(self).update(
            host=None if _parse_location(location) is ProxyLocation.Disabled else host,
            port=_whole_number("port", port, 0, 65535),
            root_path=root_path.rstrip("/"),
            request_timeout_s=None if unlimited else request_timeout_s,
            keep_alive_timeout_s=max(keep_alive_s, 0),
            max_body_bytes=_whole_number("max_body_bytes", max_body_bytes, 0, 2**31),
            max_queued_requests=_whole_number("max_queued_requests", max_queued_requests, 1, 2**20),
        )


def _checked_autoscaling_option(name: str, value: Any) -> Any:
    if name == "max_replicas":
        return checked_count(name, value, minimum=1)
    if name.endswith("_replicas"):
        return checked_count(name, value)
    if name != "aggregation_function":
        return checked_number(name, value, allow_zero=name.endswith("_delay_s"))
    if value not in list(AggregationFunction):
        raise ValueError(f"{name} is {value!r}; it must be 'mean', 'max' or 'min'")
    return AggregationFunction(value)


def _parse_location(location: object) -> ProxyLocation:
    """Return the location for one of Ray's names, or for an enum whose values they are."""
    name = getattr(location, "value", location)
    if name is None:
        return ProxyLocation.HeadOnly
    # Ray also accepts this older name for Disabled.
    if name == "NoServer":
        return ProxyLocation.Disabled
    if name not in list(ProxyLocation):
        raise ValueError(f"a proxy's location is HeadOnly, EveryNode or Disabled, not {name!r}")
    return ProxyLocation(name)


def _finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise TypeError(f"{name} must be a finite number, not {value!r}")
    return value


def _whole_number(name: str, value: Any, minimum: int, maximum: int) -> int:
    whole_number(minimum, maximum)(name, value)
    return int(value)


def __dir__() -> list[str]:
    return __all__
