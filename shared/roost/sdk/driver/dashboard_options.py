"""Checks the dashboard arguments of `init`, and finds the dashboard's link in a state directory."""

import contextlib
import warnings
from typing import Any

from roost.sdk.client.printing import say
from roost.state_dir.dashboard_key import (
    DASHBOARD_PROBLEM,
    DASHBOARD_URL,
    LINK_COMMAND,
    sign_in_link,
)
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.system.errors import ClusterError

# The frames from a warning to the user's line: this module, `init`, its decorator, its caller.
_CALLER_LEVEL = 4


class DashboardOptions:
    """The checked dashboard arguments of `init`.

    `host` and `port` are for a cluster that `init` starts. A `port` of None starts no dashboard.
    """

    def __init__(self, include: Any, host: Any, port: Any) -> None:
        if not isinstance(host, str | None):
            raise TypeError(f"dashboard_host must be a str, not {host!r}")
        if not isinstance(port, int | None) or isinstance(port, bool):
            raise TypeError(f"dashboard_port must be an int, not {port!r}")
        if not 0 <= (port or 0) <= 65535:
            raise ValueError(f"dashboard_port is {port}, and must be from 0 to 65535")
        if include is None:
            self._wanted = bool(host) or port is not None
        else:
            self._wanted = bool(include)
        self.host: str | None = host
        self.port: int | None = (port or 0) if self._wanted else None

    def announce(self, state_dir: StateDir | None) -> None:
        """Print the link, or warn that there is none, if a dashboard was asked for."""
        if not self._wanted:
            return
        if link := link_of(state_dir):
            say(f"the dashboard is at {link}")
        elif state_dir and (problem := state_dir.stored(DASHBOARD_PROBLEM)):
            warnings.warn(f"the cluster has no dashboard: {problem}", stacklevel=_CALLER_LEVEL)
        else:
            warnings.warn(
                "init() joined a running cluster, and started no dashboard: `roost dashboard` "
                f"starts one, and `{LINK_COMMAND}` finds one that runs",
                stacklevel=_CALLER_LEVEL,
            )


def state_dir_of(address: str, *state_dirs: StateDir | None) -> StateDir | None:
    """Return the state directory, among those given, whose cluster has its head at `address`."""
    for state_dir in state_dirs:
        # A script that names its cluster has no need of a state directory that it can read.
        with contextlib.suppress(ClusterError):
            if state_dir and state_dir.stored(ADDRESS) == address:
                return state_dir
    return None


def link_of(state_dir: StateDir | None) -> str | None:
    """Return the sign-in link of that cluster's dashboard, or None if it has no dashboard."""
    url = state_dir.stored(DASHBOARD_URL) if state_dir else None
    if not (state_dir and url):
        return None
    token = state_dir.stored(TOKEN)
    return sign_in_link(url, token) if token else None
