"""Says how other machines join the state directory's cluster, for `up` and `invite`."""

import shlex
import sys

from roost.local_cluster import encryption, stored_cluster
from roost.net.addresses import TOWARD_HEAD, is_loopback
from roost.state_dir.folder import ADDRESS, REDIS_URL, TLS_CA, TOKEN, StateDir
from roost.system.errors import ClusterError
from roost_cli.output.messages import print_json, warn


def invite(json: bool) -> None:
    state_dir = StateDir.current()
    if (address := state_dir.get(ADDRESS)) is None:
        raise ClusterError(
            f"no cluster is running under {state_dir.path}: run this on the head's machine"
        )
    if is_loopback(address.rpartition(":")[0]):
        warn(f"only this machine can reach {address}: give `roost up` a --host that others can")
    _print_commands(address, state_dir.require(TOKEN), json)


def show_after_start(state_dir: StateDir, address: str) -> None:
    """Print how to join a cluster that other machines can reach."""
    if is_loopback(address.rpartition(":")[0]):
        return
    # Output that no terminal shows is kept as a log, where the token must not be.
    if sys.stdout.isatty():
        _print_commands(address, state_dir.stored(TOKEN) or "", json=False)
    else:
        print("`roost invite` prints the commands for other machines.", flush=True)


def warn_if_unencrypted(state_dir: StateDir, host: str) -> None:
    """Warn of what a cluster that has just started sends in the clear, and say how to mend it."""
    if not (exposed := encryption.shortfall(state_dir, host)):
        return
    if state_dir.stored(TLS_CA) and not (state_dir.path / stored_cluster.REDIS_FOLDER).exists():
        fix = f"Give your Redis TLS, and write rediss in {REDIS_URL.variable}"
    else:
        fix = (
            "It was resumed as it ran before. To encrypt it, run `roost stop`, add --tls to "
            "`roost up`, and join its nodes again. --no-tls runs it with none, and no warning"
        )
    warn(f"the cluster sends {exposed} over the network unencrypted. {fix}")


def _print_commands(address: str, token: str, json: bool) -> None:
    secret, address = f"{TOKEN.variable}={shlex.quote(token)}", shlex.quote(address)
    node = f"{secret} roost raylet --address {address} --host {TOWARD_HEAD}"
    driver = f"{secret} {ADDRESS.variable}={address} python script.py"
    if json:
        print_json({"node": node, "driver": driver})
    else:
        # This avoids `show`, which would break a long command over two lines.
        print(f"To add a node:\n  {node}\nTo run a driver:\n  {driver}", flush=True)
