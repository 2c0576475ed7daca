"""PREPARING_ENV in words."""

from collections.abc import Sequence

from roost.core.model.phrases import duration, listed, sentence
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.core.state.nodes import Lease

_MAX_STEP_CHARS = 500


def preparing_env(state: State, leases: Sequence[Lease], now_ms: int) -> Wording:
    nodes = listed(list(dict.fromkeys(state.nodes.live[x.node_id].title for x in leases)))
    first = min(leases, key=lambda lease: state.preparing[lease.id])
    age = duration(now_ms - state.preparing[first.id])
    detail = f"it has its resources on {nodes}, where its environment has been building for {age}"
    step = state.leader_local.of(first).detail[:_MAX_STEP_CHARS]
    return Wording(sentence(f"{detail}: {step}" if step else detail))
