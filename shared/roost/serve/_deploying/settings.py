"""A deployment's options, with their defaults and checks.

They are checked where a program gives them, and reach the controller inside a spec.
"""

import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any, Self

from roost._pickled import pickled_as
from roost.core.fit.resources import check_fits_group
from roost.core.model.quantities import to_numbers
from roost.core.model.shapes import Shape, Strategy
from roost.sdk.api import options, scheduling
from roost.sdk.api.placement_groups import parse_bundles
from roost.sdk.api.plain_errors import plain_errors
from roost.serve._common.number_checks import checked_count, checked_number
from roost.serve.config import AutoscalingConfig

# A replica is replaced after this many failed health checks in a row.
HEALTH_FAILURE_THRESHOLD = 3
_AUTO_DEFAULTS = {"max_replicas": 100}
_MAX_PAUSE_TIMEOUT_S = 20
_ACTOR_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "label_selector"),
    *("fallback_strategy", "runtime_env", "priority"),
)
_UNSUPPORTED = frozenset(
    {"backpressure_config", "deployment_actors", "gang_scheduling_config", "logging_config"}
    | {"func_or_class", "max_concurrent_queries", "max_surge_percent", "route_prefix"}
    | {"request_router_config", "rolling_update_percentage", "version"}
)


@pickled_as("ServeSettings")
@dataclass(frozen=True)
class DeploymentSettings:
    """The options of one deployment, under the names that `serve.deployment` takes."""

    num_replicas: int = 1
    autoscaling_config: AutoscalingConfig | None = None
    ray_actor_options: dict[str, Any] = field(default_factory=lambda: {"num_cpus": 1})
    placement_group_bundles: list[dict[str, float]] | None = None
    placement_group_strategy: str | None = None
    placement_group_bundle_label_selector: list[dict[str, str]] | None = None
    max_replicas_per_node: int | None = None
    user_config: Any = None
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1
    max_constructor_retry_count: int = 20
    graceful_shutdown_wait_loop_s: float = 0
    graceful_shutdown_timeout_s: float = 20
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30

    @property
    def pause_timeout_s(self) -> float:
        """How long a replica pauses new requests and waits for ongoing ones, to reconfigure."""
        return min(self.graceful_shutdown_timeout_s, _MAX_PAUSE_TIMEOUT_S)

    @plain_errors()
    def updated(self, given: Mapping[str, Any]) -> Self:
        """Return a copy with these options checked and applied. None restores a default."""
        defaults, changes = DeploymentSettings(), {}
        for name, value in _with_scaling_resolved(given).items():
            if name not in _CHECKS:
                options.check_unknown(name, value, [*_CHECKS, "name"], _UNSUPPORTED, TypeError)
            elif value is None:
                changes[name] = getattr(defaults, name)
            else:
                changes[name] = _CHECKS[name](name, value)
        settings = replace(self, **changes)
        settings._shapes()
        return settings

    def scaled(self, percent: float) -> Self:
        """Return a copy with every count of replicas scaled to a `target_capacity`."""
        from roost.config.kuberay.serve import scale_replicas

        scale = partial(scale_replicas, percent=Decimal(str(percent)))
        if not (self.autoscaling_config and percent):
            return replace(self, num_replicas=scale(self.num_replicas), autoscaling_config=None)
        scaling = dataclasses.asdict(self.autoscaling_config)
        scaling |= {key: scale(n) for key, n in scaling.items() if n and key.endswith("_replicas")}
        return replace(self, autoscaling_config=AutoscalingConfig(**scaling))

    def resources(self) -> dict[str, float]:
        """Return the resources that one replica takes, with all of its placement group."""
        units: Counter[str] = Counter()
        for shape in self._shapes():
            units.update(dict(shape.amounts))
        return to_numbers(units.items())

    def bundle_selectors(self) -> list[dict[str, str]]:
        """Return the label selector of each bundle in a replica's placement group."""
        count = len(self.placement_group_bundles or ())
        if selectors := self.placement_group_bundle_label_selector:
            return selectors * count if len(selectors) == 1 else selectors
        # The replica itself runs in the first bundle.
        return [self.ray_actor_options.get("label_selector", {}), *[{}] * (count - 1)]

    def _shapes(self) -> list[Shape]:
        """Return the shapes of a replica's bundles or actor. Raise if its options conflict."""
        actor = scheduling.shape_of(self.ray_actor_options, default_cpus=1)
        fallbacks = self.ray_actor_options.get("fallback_strategy", ())
        if fallbacks and self.placement_group_bundles:
            raise ValueError("fallback_strategy cannot go with placement_group_bundles")
        if self.max_replicas_per_node and self.placement_group_bundles:
            raise ValueError("max_replicas_per_node cannot go with placement_group_bundles")
        if self.placement_group_bundles is not None:
            bundles = parse_bundles(self.placement_group_bundles, self.bundle_selectors())
            check_fits_group(actor, bundles, 0)
            return bundles
        for name in ("placement_group_strategy", "placement_group_bundle_label_selector"):
            if getattr(self, name):
                raise ValueError(f"{name} needs placement_group_bundles")
        return [actor]


def _with_scaling_resolved(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the options with "auto" expanded, and autoscaling off if there is a fixed count."""
    count, scaling = given.get("num_replicas"), given.get("autoscaling_config")
    if count == "auto":
        if isinstance(scaling, AutoscalingConfig):
            # `vars` has only the fields that the user gave, so the defaults of "auto" fill the
            # rest.
            scaling = vars(scaling)
        scaling = _AUTO_DEFAULTS | _checked_dict("autoscaling_config", scaling or {})
        return {**given, "num_replicas": None, "autoscaling_config": scaling}
    if count is None:
        return given
    if scaling is not None:
        raise ValueError("a number as num_replicas cannot go with autoscaling_config: use 'auto'")
    return {**given, "autoscaling_config": None}


def _checked_dict(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {value!r}")
    return dict(value)


def _checked_dicts(name: str, value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{name} must be a list of one or more dicts, not {value!r}")
    return [_checked_dict(f"each entry of {name}", each) for each in value]


def _checked_scaling(name: str, value: Any) -> AutoscalingConfig:
    if isinstance(value, AutoscalingConfig):
        return value
    return AutoscalingConfig(**_checked_dict(name, value))


def _checked_actor_options(name: str, value: Any) -> dict[str, Any]:
    checks = {key: options.ACTOR[key] for key in _ACTOR_OPTIONS}
    return {"num_cpus": 1} | options.merged({}, _checked_dict(name, value), checks)


def _checked_strategy(name: str, value: Any) -> Any:
    Strategy.parse(value)
    return value


def _checked_user_config(name: str, value: Any) -> Any:
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be JSON-serializable: {error}") from None
    return value


def _checked_positive(name: str, value: Any) -> int:
    options.whole_number(1)(name, value)
    return int(value)


def _checked_queue_limit(name: str, value: Any) -> int:
    return -1 if value == -1 else _checked_positive(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "num_replicas": checked_count,
    "autoscaling_config": _checked_scaling,
    "ray_actor_options": _checked_actor_options,
    "placement_group_bundles": _checked_dicts,
    "placement_group_strategy": _checked_strategy,
    "placement_group_bundle_label_selector": _checked_dicts,
    "max_replicas_per_node": _checked_positive,
    "user_config": _checked_user_config,
    "max_ongoing_requests": _checked_positive,
    "max_queued_requests": _checked_queue_limit,
    "max_constructor_retry_count": _checked_positive,
    "graceful_shutdown_wait_loop_s": partial(checked_number, allow_zero=True),
    "graceful_shutdown_timeout_s": partial(checked_number, allow_zero=True),
    "health_check_period_s": checked_number,
    "health_check_timeout_s": checked_number,
}
