"""Turns a node type into a raylet's command-line flags, for whatever starts a raylet."""

import json

from roost.core.model.quantities import format_units
from roost.core.model.spec import NodeType


def raylet_flags(node_type: NodeType) -> list[str]:
    """Return the flags that make a raylet offer what its node type says, and nothing else."""
    # The JSON is written by hand, because a float could not carry every amount exactly.
    amounts = (f"{json.dumps(name)}: {format_units(n)}" for name, n in node_type.resources.items())
    return [
        f"--node-type={node_type.name}",
        f"--resources={{{', '.join(amounts)}}}",
        f"--labels={json.dumps(node_type.labels)}",
        "--no-detect",
        *(["--detect-memory"] if node_type.detects_memory else []),
    ]
