"""How many replicas a deployment's load calls for."""

import math
import statistics
from collections.abc import Callable, Iterable

from roost.serve._control.state import Deployment, Phase, Scaling
from roost.serve.config import AggregationFunction, AutoscalingConfig

# A router that has gone says no last word.
_QUEUE_KNOWN_FOR_S = 2.0
_LONGEST_SAMPLE_S = 0.5
_AGGREGATES: dict[str, Callable[[Iterable[float]], float]] = {
    AggregationFunction.MEAN: statistics.fmean,
    AggregationFunction.MAX: max,
    AggregationFunction.MIN: min,
}
# A mean over time is never exact, and 2.001 requests must not call for a replica more than 2.
_SLACK = 0.01


def sample_period_s(config: AutoscalingConfig) -> float:
    return min(config.metrics_interval_s, _LONGEST_SAMPLE_S)


def initial_count(config: AutoscalingConfig) -> int:
    return config.min_replicas if config.initial_replicas is None else config.initial_replicas


def clamped(config: AutoscalingConfig, count: int) -> int:
    return min(max(count, config.min_replicas), config.max_replicas)


def wanted_count(deployment: Deployment, config: AutoscalingConfig, now_s: float) -> int:
    scaling, wanted = deployment.scaling, deployment.wanted
    queued = _queued(scaling, now_s)
    if not wanted:
        # Requests wait for the first replica, so it has no delay.
        scaling.samples.clear()
        scaling.direction = 0
        return int(queued > 0)
    load = queued + sum(replica.load for replica in deployment.in_phase(Phase.RUNNING))
    desired = _desired(config, wanted, _smoothed(scaling, config, load, now_s), busy=load > 0)
    if (direction := (desired > wanted) - (desired < wanted)) != scaling.direction:
        scaling.direction, scaling.since_s = direction, now_s
    delay_s = config.upscale_delay_s if direction > 0 else config.downscale_delay_s
    if desired == 0 and config.downscale_to_zero_delay_s is not None:
        delay_s = config.downscale_to_zero_delay_s
    if now_s - scaling.since_s < delay_s:
        return wanted
    scaling.direction = 0
    return desired


def _queued(scaling: Scaling, now_s: float) -> int:
    scaling.queues = {
        router: (at_s, count)
        for router, (at_s, count) in scaling.queues.items()
        if now_s - at_s < _QUEUE_KNOWN_FOR_S
    }
    return sum(count for _, count in scaling.queues.values())


def _smoothed(scaling: Scaling, config: AutoscalingConfig, load: float, now_s: float) -> float:
    samples = scaling.samples
    # A replica's figure lasts for one period, and must be sampled within it.
    if not samples or now_s - samples[-1][0] >= sample_period_s(config) / 2:
        samples.append((now_s, load))
    while len(samples) > 1 and now_s - samples[0][0] > config.look_back_period_s:
        samples.popleft()
    return _AGGREGATES[config.aggregation_function](value for _, value in samples)


def _desired(config: AutoscalingConfig, wanted: int, load: float, busy: bool) -> int:
    exact = load / config.target_ongoing_requests
    factor = config.upscaling_factor if exact > wanted else config.downscaling_factor
    desired = math.ceil(wanted + (exact - wanted) * factor - _SLACK)
    if desired == wanted and math.ceil(exact - _SLACK) < wanted:
        # A small factor would otherwise never let the last few go.
        desired -= 1
    # The last replica goes in a step of its own, and only if there is no request at all.
    keeps_one = wanted > 1 or load > 0 or busy
    return clamped(config, max(desired, int(keeps_one)))
