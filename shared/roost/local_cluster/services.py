"""How the services are run: their command lines and their environment."""

import os
import sys

from roost.local_cluster.certificates import tls_variables
from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)

# The roles of a home's processes.
REDIS = "redis"
GCS = "gcs"
RAYLET = "raylet"
AUTOSCALER = "autoscaler"
DASHBOARD = "dashboard"
SUPERVISOR = "supervisor"
SCRIPT = "script"

LOGS = "logs"


def module(role: str) -> str:
    return f"roost_{role}"


def command(role: str, *arguments: str) -> list[str]:
    # -P keeps a user's own `random.py` or `roost.py` in the current folder from being imported.
    return [sys.executable, "-P", "-m", module(role), *arguments]


def environment(state_dir: StateDir) -> dict[str, str]:
    """This process's environment, less whatever could name a cluster other than the home's."""
    settings = {each.variable for each in (ADDRESS, TOKEN, REDIS_URL, CLUSTER_ID, *TLS_SETTINGS)}
    # Under --as-ray, `init()` reads this one too.
    settings.add("RAY_ADDRESS")
    kept = {name: value for name, value in os.environ.items() if name not in settings}
    return kept | tls_variables(state_dir) | {STATE_DIR_VARIABLE: str(state_dir.path)}


def head_flags(state_dir: StateDir) -> list[str]:
    """For the head of the home's cluster file."""
    from roost.config.raylet_flags import raylet_flags
    from roost.state_dir.first_spec import first_spec

    spec = first_spec(state_dir)
    return raylet_flags(spec.types[spec.head_type])
