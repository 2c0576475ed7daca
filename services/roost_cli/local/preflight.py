"""Checks a cluster file's provider before `roost up` or `roost apply` relies on it.

It asks whether the nodes could reach the head, whether the user agrees to the cost, and whether a
dry run of the launches succeeds. It starts no instance.
"""

import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.escapes import escaped
from roost.core.model.phrases import counted
from roost.core.model.providers import PROCESS_PROVIDER, PROVIDERS
from roost.core.model.spec import MAX_WORKERS, MICROS, ClusterSpec
from roost.local_cluster import services
from roost.local_cluster.offline_operations import run_offline_operation
from roost.net.addresses import is_loopback
from roost.state_dir.first_spec import first_spec, store_first_spec
from roost.state_dir.folder import CLUSTER_ID, LOOPBACK, StateDir
from roost.system.errors import ClusterError
from roost.system.ids import new_id
from roost_cli.output.display import spinner
from roost_cli.output.messages import warn

_OR_REHEARSE = "or add --local to rehearse the nodes on this machine"


def check_before_launch(spec: ClusterSpec, host: str | None, agreed: bool) -> None:
    """Raise unless the provider can launch nodes for a new cluster and the user agrees.

    `host` is None unless the user gave --host. `agreed` is --yes.
    """
    if spec.provider == PROCESS_PROVIDER:
        return
    if PROVIDERS[spec.provider].remote:
        if host is None:
            raise InvalidInput(
                f"the head runs on this machine, and nodes on provider {spec.provider} cannot "
                f"reach its loopback: give --host an address that they can reach, {_OR_REHEARSE}"
            )
        if is_loopback(host):
            warn(f"--host {host} is loopback: nodes on other machines will start, and fail to join")
        if not agreed:
            _confirm_spending(spec)
    with tempfile.TemporaryDirectory() as folder:
        state_dir = StateDir(Path(folder))
        state_dir.store(CLUSTER_ID, new_id())
        if cause := _dry_run(state_dir, spec, host or LOOPBACK):
            raise ClusterError(f"nothing was started: {cause}")


def check_before_apply(
    state_dir: StateDir, spec: ClusterSpec, host: str, running: Collection[str]
) -> None:
    """Raise if the provider could not launch what a changed file describes.

    A change replaces the workers of the `running` node types, so those must launch.
    """
    if (first := first_spec(state_dir)).provider == PROCESS_PROVIDER:
        return
    from roost.core.decide.calls import changed_spec

    try:
        changed_spec(first, spec)
    except (Refused, InvalidInput):
        return  # The GCS refuses it too, and says why.
    if not (cause := _dry_run(state_dir, spec, host, running)):
        return
    # The autoscaler may have credentials that this command lacks.
    if _dry_run(state_dir, first, host):
        warn(f"the file is applied untried, as the cluster's first one fails here too: {cause}")
    else:
        raise InvalidInput(f"nothing was changed: {cause}")


def _dry_run(
    state_dir: StateDir, spec: ClusterSpec, host: str, needed: Collection[str] = ()
) -> str:
    """Have the provider check the spec. Return why it failed, or "" if it did not."""
    with spinner(f"Checking provider {spec.provider}"), tempfile.TemporaryDirectory() as folder:
        store_first_spec(StateDir(Path(folder)), spec)
        flags = f"--host={host}", *(f"--needed={name}" for name in needed)
        return run_offline_operation(services.environment(state_dir), f"--check={folder}", *flags)


def spending(spec: ClusterSpec) -> str:
    """Return a sentence that says what the cluster launches at once, and how far it can grow."""
    at_first = {name: bounds.initial for name, bounds in spec.bounds.items()}
    most = min(sum(bounds.maximum for bounds in spec.bounds.values()), spec.max_workers)
    now = counted(sum(at_first.values()), "worker") + _hourly_price(spec, at_first)
    if most == sum(at_first.values()):
        growth = ""
    elif most >= MAX_WORKERS:
        growth = ", and more with no limit as work needs them"
    else:
        price = _hourly_price(spec, _most_expensive(spec, most))
        growth = f", and up to {most}{price} as work needs them"
    return f"cluster {spec.name} launches {now} on {spec.provider} now{growth}"


def _most_expensive(spec: ClusterSpec, nodes: int) -> dict[str, int]:
    """Return the node counts, by type, that make this many nodes cost the most.

    A type with no price goes first, since it may be the most expensive.
    """
    counts = {}
    for each in sorted(
        spec.node_types, key=lambda t: (t.price_micros is not None, -(t.price_micros or 0))
    ):
        counts[each.name] = min(spec.bounds[each.name].maximum, nodes)
        nodes -= counts[each.name]
    return counts


def _hourly_price(spec: ClusterSpec, counts: dict[str, int]) -> str:
    """Return the price of these nodes in brackets, or "" unless each has a price."""
    prices = [(spec.types[name].price_micros, count) for name, count in counts.items() if count]
    known = [price * count for price, count in prices if price is not None]
    return f" ({sum(known) / MICROS:,.2f} an hour)" if known and len(known) == len(prices) else ""


def _confirm_spending(spec: ClusterSpec) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise InvalidInput(f"{spending(spec)}, which costs money: add --yes, {_OR_REHEARSE}")
    print(f"The {escaped(spending(spec))}. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ClusterError("nothing was started")
