"""PREPARING_ENV in words."""

from collections.abc import Sequence

from roost.core.nodes import Lease
from roost.core.reasons import Wording
from roost.core.state import State
from roost.core.why.phrases import duration, listed, sentence


def preparing_env(state: State, leases: Sequence[Lease], now_ms: int) -> Wording:
    nodes = listed(list(dict.fromkeys(state.nodes.live[x.node_id].title for x in leases)))
    first = min(leases, key=lambda lease: state.preparing[lease.id])
    age = duration(now_ms - state.preparing[first.id])
    detail = f"it has its resources on {nodes}, where its environment has been building for {age}"
    heard = state.pulse.nodes.get(first.node_id)
    step = heard.steps.get(first.id) if heard else None
    return Wording(sentence(f"{detail}: {step}" if step else detail))
