"""How the services are run: their command lines and their environment."""

import json
import os
import sys
from typing import TYPE_CHECKING

from roost.bus.home import ADDRESS, CLUSTER_ID, HOME_VARIABLE, REDIS_URL, TOKEN, Home

if TYPE_CHECKING:
    from roost.core.spec import ClusterSpec, NodeType

# The roles of a home's processes.
REDIS = "redis"
GCS = "gcs"
RAYLET = "raylet"
AUTOSCALER = "autoscaler"
SUPERVISOR = "supervisor"
SCRIPT = "script"

LOOPBACK = "127.0.0.1"
LOGS = "logs"


def command(role: str, *arguments: str) -> list[str]:
    # -P keeps a user's own `random.py` or `roost.py` in the current folder from being imported.
    return [sys.executable, "-P", "-m", f"roost_{role}", *arguments]


def environment(home: Home) -> dict[str, str]:
    """This process's environment, less whatever could name a cluster other than the home's."""
    settings = {setting.variable for setting in (ADDRESS, TOKEN, REDIS_URL, CLUSTER_ID)}
    kept = {name: value for name, value in os.environ.items() if name not in settings}
    return kept | {HOME_VARIABLE: str(home.path)}


def stored_spec(home: Home) -> "ClusterSpec | None":
    if not home.spec_file.exists():
        return None
    from roost.core.spec import ClusterSpec
    from roost.internal import types_pb2

    return ClusterSpec.from_proto(types_pb2.ClusterSpec.FromString(home.spec_file.read_bytes()))


def store_spec(home: Home, spec: "ClusterSpec") -> None:
    home.write(home.spec_file.name, spec.to_proto().SerializeToString())


def node_arguments(node_type: "NodeType") -> list[str]:
    """What makes a raylet offer just what its type declares."""
    from roost.core.quantities import format_units

    # Written by hand, as a float would round a large amount.
    amounts = [f"{json.dumps(name)}: {format_units(n)}" for name, n in node_type.resources.items()]
    return [
        f"--node-type={node_type.name}",
        "--no-detect",
        f"--resources={{{', '.join(amounts)}}}",
        f"--labels={json.dumps(node_type.node_labels)}",
    ]
