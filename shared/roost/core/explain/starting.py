"""Words the reasons of work that is on its way to running, and asks nothing of the scheduler.

They are PREPARING_ENV, and for an actor WAITING_FOR_INPUT and STARTING.
"""

from collections.abc import Sequence

from roost.core.model.phrases import duration, listed, sentence
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Actor
from roost.core.state.nodes import Lease

_MAX_STEP_CHARS = 500

INPUT_NOT_READY = Wording(
    "An argument of its constructor is not ready.",
    "See why the task that makes that argument waits.",
)


def in_constructor(state: State, actor: Actor) -> Wording:
    node = state.nodes.live[actor.node_id]
    return Wording(f"It has its resources on {node.title}; its constructor has not returned.")


def preparing_step(state: State, leases: Sequence[Lease]) -> str:
    """Return the step and the installer's last line, for the lease that has prepared longest."""
    first = min(leases, key=lambda lease: state.preparing[lease.id])
    return state.leader_local.of(first).step[:_MAX_STEP_CHARS]


def preparing_env(state: State, leases: Sequence[Lease], now_ms: int) -> Wording:
    nodes = listed(list(dict.fromkeys(state.nodes.live[x.node_id].title for x in leases)))
    age = duration(now_ms - min(state.preparing[lease.id] for lease in leases))
    detail = f"it has its resources on {nodes}, where its environment has been building for {age}"
    step = preparing_step(state, leases)
    return Wording(sentence(f"{detail}: {step}" if step else detail))
