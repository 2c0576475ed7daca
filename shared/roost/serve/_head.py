"""Internal. The options that keep Serve's own actors and tasks on the head."""

from typing import Any

import roost
from roost.core.model.labels import NODE_TYPE_LABEL
from roost.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Long polls and requests must never wait for a place in an actor.
UNLIMITED_CONCURRENCY = 2**31 - 1


def on_head() -> dict[str, Any]:
    """On a worker they would keep that node alive. A pin would not outlast a restart of the head,
    which comes back under a new id, so its type selects it."""
    heads = [node for node in roost.nodes() if node["IsHead"]]
    if (head := max(heads, key=lambda node: node["Alive"], default=None)) is None:
        raise RuntimeError("Serve runs on the head, and this cluster has none")
    return {
        "num_cpus": 0,
        "label_selector": {k: v for k, v in head["Labels"].items() if k == NODE_TYPE_LABEL},
        "scheduling_strategy": NodeAffinitySchedulingStrategy(head["NodeID"], soft=True),
    }


def lasting_actor(name: str) -> dict[str, Any]:
    """For an actor that outlives its creator and any crash, and whose calls can be repeated."""
    return on_head() | {
        "name": name,
        "lifetime": "detached",
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": UNLIMITED_CONCURRENCY,
    }
