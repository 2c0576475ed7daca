"""The roles of a local cluster's processes, and the command line and environment of a service."""

import os
import sys

from roost.state_dir.folder import (
    ADDRESS,
    CLUSTER_ID,
    REDIS_URL,
    STATE_DIR_VARIABLE,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)

# Process records store these names, and a cluster's status lists its services by them.
REDIS = "redis"
GCS = "gcs"
RAYLET = "raylet"
AUTOSCALER = "autoscaler"
DASHBOARD = "dashboard"
SUPERVISOR = "supervisor"
# The user's program under `roost run --cluster`.
SCRIPT = "script"


def module(role: str) -> str:
    """Return the package that runs this service."""
    return f"roost_{role}"


def command(role: str, *arguments: str) -> list[str]:
    """Return the command line that runs this service with the current Python."""
    # -P keeps a user's own `random.py` or `roost.py` in the current folder from being imported.
    return [sys.executable, "-P", "-m", module(role), *arguments]


def environment(state_dir: StateDir) -> dict[str, str]:
    """Return this process's environment, changed to name only the state directory's cluster."""
    settings = {each.variable for each in (ADDRESS, TOKEN, REDIS_URL, CLUSTER_ID, *TLS_SETTINGS)}
    # Under --as-ray, `init()` reads this one too.
    settings.add("RAY_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if name not in settings}
    # Workers and jobs inherit the TLS settings from their raylet.
    for setting in TLS_SETTINGS:
        if value := state_dir.stored(setting):
            variables[setting.variable] = value
    return variables | {STATE_DIR_VARIABLE: str(state_dir.path)}
