"""Decides which running cluster `init` joins, from the address and the state directory.

It waits for a cluster that is starting, or whose head is restarting. It only reads the state
directory, and starts nothing.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from roost.local_cluster import stored_cluster
from roost.sdk.client.printing import say
from roost.sdk.driver.throwaway_cluster import inherited_state_dir, started_here
from roost.state_dir.folder import ADDRESS, CLUSTER_ID, LOOPBACK, STOP_COMMAND, TOKEN, StateDir
from roost.system.errors import Unavailable

# This is several times the supervisor's longest pause before it restarts a service.
HEAD_TIMEOUT_S = 30.0
# A head that something else runs, such as compose, may be restarting too.
_UNSUPERVISED_HEAD_TIMEOUT_S = 5.0
_SAY_WAITING_AFTER_S = 3.0
_RETRY_EVERY_S = 0.1
_LOCAL_CLUSTER_ADVICE = "pass address='local' for a separate cluster that ends with this script"

# What is made of an address and a token: a session, as a rule.
T = TypeVar("T")


def join(named: str, attach: Callable[[str, str], T]) -> T | None:
    """Attach to the cluster at HOST:PORT, or for "auto" or "" to that of the state directory.

    Both prefer a cluster of `cluster_utils` in this process, and "auto" then one that an ancestor
    started. Returns None only if `named` is empty and no cluster runs in the state directory.
    """
    for own in reversed(started_here):
        if named.replace("localhost:", f"{LOOPBACK}:") in ("", "auto", own.address):
            return attach(own.address, own.token)
    inherited, state_dir = inherited_state_dir(), StateDir.current()
    if inherited and (running := inherited.stored(ADDRESS)) and named in ("auto", running):
        return attach(running, inherited.stored(TOKEN) or "")
    if named not in ("", "auto") and not (
        state_dir.is_supervised() and named == state_dir.stored(ADDRESS)
    ):
        return attach(named, state_dir.require(TOKEN))
    if session := _wait_for_head(state_dir, attach):
        return session
    if named and stored_cluster.exists(state_dir):
        raise Unavailable(
            f"no cluster was found: {ADDRESS.variable} is not set, and the one in "
            f"{state_dir.path} is stopped. `roost up FILE` resumes it"
        )
    if named:
        raise Unavailable(
            f"no cluster was found: {ADDRESS.variable} is not set, "
            f"and none runs in {state_dir.path}"
        )
    if state_dir.stored(CLUSTER_ID):
        say(
            f"the cluster in {state_dir.path} is stopped, so this script starts a separate one, "
            "which ends with it. `roost up FILE` resumes that cluster, and `roost down` deletes it"
        )
    return None


def _wait_for_head(state_dir: StateDir, attach: Callable[[str, str], T]) -> T | None:
    """Attach to the state directory's head, retrying while it does not answer.

    Returns None if no cluster runs there. The directory is read again for each try, as its cluster
    may start or stop meanwhile.
    """
    began_s, said = time.monotonic(), False
    while True:
        supervised, address = state_dir.is_supervised(), state_dir.stored(ADDRESS)
        if not (supervised or address):
            return None
        problem = "it is still starting or stopping"
        try:
            if address:
                return attach(address, state_dir.require(TOKEN))
        except Unavailable as error:
            problem = str(error)
        waited_s = time.monotonic() - began_s
        if waited_s >= (HEAD_TIMEOUT_S if supervised else _UNSUPERVISED_HEAD_TIMEOUT_S):
            raise Unavailable(
                f"the head of the cluster in {state_dir.path} gave no answer in {waited_s:.0f} s "
                f"({problem}). {_ways_forward(state_dir, supervised)}, or {_LOCAL_CLUSTER_ADVICE}"
            )
        if waited_s >= _SAY_WAITING_AFTER_S and not said:
            say(f"waiting for the head of the cluster in {state_dir.path}")
            said = True
        time.sleep(_RETRY_EVERY_S)


def _ways_forward(state_dir: StateDir, supervised: bool) -> str:
    """Return the advice for a user whose head does not answer."""
    if supervised:
        return (
            f"See why in {state_dir.path / 'logs'} and try again, end the cluster with `roost down`"
        )
    if state_dir.stored(CLUSTER_ID) and not state_dir.get(STOP_COMMAND):
        return "Resume the cluster with `roost up FILE`, delete it with `roost down`"
    return f"Start the head again, delete {state_dir.path / ADDRESS.file} if it has gone for good"
