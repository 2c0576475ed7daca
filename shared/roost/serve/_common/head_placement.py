"""The options that keep Serve's own actors and tasks on the head node."""

from typing import Any

import roost
from roost.core.model.labels import NODE_TYPE_LABEL
from roost.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# Long polls and requests must never wait for an actor's concurrency limit.
UNLIMITED_CONCURRENCY = 2**31 - 1


def head_options() -> dict[str, Any]:
    """Return the options that place an actor or a task on the head, with no CPU.

    On a worker node, it would keep that node from scaling down. The selector names the head's node
    type, and the affinity to its id is only soft, because a restarted head has a new id.
    """
    heads = [node for node in roost.nodes() if node["IsHead"]]
    if (head := max(heads, key=lambda node: node["Alive"], default=None)) is None:
        raise RuntimeError("Serve runs on the head, and this cluster has none")
    return {
        "num_cpus": 0,
        "label_selector": {k: v for k, v in head["Labels"].items() if k == NODE_TYPE_LABEL},
        "scheduling_strategy": NodeAffinitySchedulingStrategy(head["NodeID"], soft=True),
    }


def system_actor_options(name: str) -> dict[str, Any]:
    """Return the options of the controller, the proxy or a release.

    Such an actor outlives its creator and restarts after any crash. Its calls are retried, so each
    of its methods must be safe to repeat.
    """
    return head_options() | {
        "name": name,
        "lifetime": "detached",
        "preemptible": False,
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": UNLIMITED_CONCURRENCY,
    }
