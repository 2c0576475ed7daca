"""Works out how many replicas a deployment's load calls for.

`decide` calls it at each step. It changes only the deployment's `AutoscalingState`.
"""

import math
import statistics
from collections.abc import Callable, Iterable

from roost.serve._control.state import AutoscalingState, DeploymentState, ReplicaPhase
from roost.serve.config import AggregationFunction, AutoscalingConfig

# A router's report expires, since one that has died never reports an empty queue.
_QUEUE_REPORT_TTL_S = 2.0
_MAX_SAMPLE_PERIOD_S = 0.5
_AGGREGATES: dict[str, Callable[[Iterable[float]], float]] = {
    AggregationFunction.MEAN: statistics.fmean,
    AggregationFunction.MAX: max,
    AggregationFunction.MIN: min,
}
# A mean over time is never exact, and a need for 2.001 replicas must not round up to 3.
_TOLERANCE = 0.01


def sample_period_s(config: AutoscalingConfig) -> float:
    return min(config.metrics_interval_s, _MAX_SAMPLE_PERIOD_S)


def initial_count(config: AutoscalingConfig) -> int:
    return config.min_replicas if config.initial_replicas is None else config.initial_replicas


def clamped(config: AutoscalingConfig, count: int) -> int:
    return min(max(count, config.min_replicas), config.max_replicas)


def next_target_replicas(
    deployment: DeploymentState, config: AutoscalingConfig, now_s: float
) -> int:
    """Return the target number of replicas. It changes only after the config's delay has passed."""
    scaling, target_replicas = deployment.scaling, deployment.target_replicas
    queued = _queued(scaling, now_s)
    if not target_replicas:
        # Requests are waiting for the first replica, so it starts with no delay.
        scaling.samples.clear()
        scaling.direction = 0
        return 1 if queued > 0 else 0
    load = queued + sum(replica.load for replica in deployment.in_phase(ReplicaPhase.RUNNING))
    smoothed_load = _smoothed(scaling, config, load, now_s)
    desired = _desired(config, target_replicas, smoothed_load, busy=load > 0)
    if desired > target_replicas:
        direction = 1
    elif desired < target_replicas:
        direction = -1
    else:
        direction = 0
    if direction != scaling.direction:
        scaling.direction, scaling.since_s = direction, now_s
    delay_s = config.upscale_delay_s if direction > 0 else config.downscale_delay_s
    if desired == 0 and config.downscale_to_zero_delay_s is not None:
        delay_s = config.downscale_to_zero_delay_s
    if now_s - scaling.since_s < delay_s:
        return target_replicas
    scaling.direction = 0
    return desired


def _queued(scaling: AutoscalingState, now_s: float) -> int:
    """Drop expired reports, and return the number of requests that are queued in all routers."""
    scaling.queues = {
        router: (at_s, count)
        for router, (at_s, count) in scaling.queues.items()
        if now_s - at_s < _QUEUE_REPORT_TTL_S
    }
    return sum(count for _, count in scaling.queues.values())


def _smoothed(
    scaling: AutoscalingState, config: AutoscalingConfig, load: float, now_s: float
) -> float:
    """Record `load` as a sample if one is due, and return the aggregate of the recent samples."""
    samples = scaling.samples
    # A replica's figure lasts for one period, so sampling twice as often misses none.
    if not samples or now_s - samples[-1][0] >= sample_period_s(config) / 2:
        samples.append((now_s, load))
    while len(samples) > 1 and now_s - samples[0][0] > config.look_back_period_s:
        samples.popleft()
    return _AGGREGATES[config.aggregation_function](value for _, value in samples)


def _desired(config: AutoscalingConfig, target_replicas: int, load: float, busy: bool) -> int:
    """Return the number of replicas for the smoothed `load`. `busy` says that there is load now."""
    exact = load / config.target_ongoing_requests
    factor = config.upscaling_factor if exact > target_replicas else config.downscaling_factor
    desired = math.ceil(target_replicas + (exact - target_replicas) * factor - _TOLERANCE)
    if desired == target_replicas and math.ceil(exact - _TOLERANCE) < target_replicas:
        # A small factor would otherwise never let the last few go.
        desired -= 1
    # The last replica goes in a step of its own, and only if there is no request at all.
    keeps_one = target_replicas > 1 or load > 0 or busy
    return clamped(config, max(desired, 1 if keeps_one else 0))
