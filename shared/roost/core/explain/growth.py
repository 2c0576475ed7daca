"""Words the reasons that are about new nodes: how the cluster is growing, or why it cannot.

Each function takes the forecast, the ask, and the nodes that the forecast has planned for it.
"""

from collections.abc import Callable, Sequence

from roost.core.explain.asks import needs
from roost.core.explain.cause_words import cause_words
from roost.core.fit.group_search import MAX_STEPS
from roost.core.model.phrases import counted, duration, listed, sentence
from roost.core.model.reasons import ReasonCode, Wording
from roost.core.plan.caps import backed_off
from roost.core.plan.forecast import Forecast
from roost.core.plan.problem import Origin, PlannedNodes, new_nodes
from roost.core.state.demands import Ask, GroupAsk


def _planning(forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]) -> Wording:
    at_once = [nodes for nodes in planned if forecast.is_planned_now(nodes)]
    parts = [needs(ask)]
    if at_once:
        parts.append(f"The autoscaler is about to launch {_types(at_once)}.")
    if len(at_once) < len(planned):
        rest = "For the rest, a" if at_once else "A"
        parts.append(f"{rest} node that is not needed must leave first, to make room.")
    return Wording(" ".join(parts))


def _rate_limited(
    forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]
) -> Wording:
    rate = forecast.rate_limit
    return Wording(
        f"{needs(ask)} A launch of {_types(planned)} waits for the {counted(rate.pending, 'node')} "
        f"now starting, as upscaling_speed allows {rate.limit} at a time."
    )


def _node_launching(
    forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]
) -> Wording:
    """Word a wait for instances that are starting, with any delay or earlier failure."""
    state = forecast.state
    instances = [
        state.instances.live[nodes.id] for nodes in planned if nodes.origin is Origin.STARTING
    ]
    age = duration(forecast.now_ms - min(instance.launched_ms for instance in instances))
    names = listed([instance.id for instance in instances])
    detail = f"{needs(ask)} It waits for {names}, starting for {age}."
    if delayed := next((each for each in instances if each.cause), None):
        detail += " " + sentence(f"the provider says of {delayed.id}: {cause_words(delayed.cause)}")
    for name in sorted({instance.node_type.name for instance in instances} & set(state.back_offs)):
        cause = cause_words(state.back_offs[name].cause)
        detail += " " + sentence(f"the last launch of {name} failed: {cause}")
    return Wording(detail)


def _launch_failing(
    forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]
) -> Wording:
    """Name the types that fail to launch, or else an instance that fails to stop."""
    state, now_ms = forecast.state, forecast.now_ms
    failing = [name for name in new_nodes(planned) if backed_off(state, name, now_ms)]
    parts = [needs(ask)]
    for name in failing:
        back_off = state.back_offs[name]
        times = counted(back_off.failures, "time")
        cause = cause_words(back_off.cause)
        parts.append(sentence(f"launching {name} has failed {times}: {cause}"))
        parts.append(f"The next try is in {duration(back_off.retry_at_ms - now_ms)}.")
    if not failing:
        instance = next((each for each in forecast.leaving if each.stop_failure), None)
        if instance is not None:
            problem = f"its place is taken by {instance.id}, which the provider fails to stop"
            parts.append(sentence(f"{problem}: {cause_words(instance.stop_failure)}"))
    fix = "Mend what the provider reports, or add another node type that can hold it."
    return Wording(" ".join(parts), fix)


def _autoscaler_down(
    forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]
) -> Wording:
    return Wording(
        f"{needs(ask)} That takes a launch of {_types(planned)}, and no autoscaler answers.",
        "Start one with `roost autoscaler`.",
    )


def _search_limit(
    forecast: Forecast, ask: Ask | GroupAsk, planned: Sequence[PlannedNodes]
) -> Wording:
    return Wording(
        f"{needs(ask)} After {MAX_STEPS:,} steps the search had found neither a placement nor "
        "proof that there is none.",
        "Use fewer different bundle sizes, split the group, or give the cluster more room.",
    )


def _types(planned: Sequence[PlannedNodes]) -> str:
    return listed(list(new_nodes(planned))) or "the nodes planned for earlier work"


WORDINGS: dict[
    ReasonCode, Callable[[Forecast, Ask | GroupAsk, Sequence[PlannedNodes]], Wording]
] = {
    ReasonCode.PLANNING: _planning,
    ReasonCode.RATE_LIMITED: _rate_limited,
    ReasonCode.NODE_LAUNCHING: _node_launching,
    ReasonCode.LAUNCH_FAILING: _launch_failing,
    ReasonCode.AUTOSCALER_DOWN: _autoscaler_down,
    ReasonCode.SEARCH_LIMIT: _search_limit,
}
