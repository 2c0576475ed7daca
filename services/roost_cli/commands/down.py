"""`roost down` stops the state directory's cluster and its instances, and deletes its state."""

from roost.state_dir.folder import ADDRESS, StateDir
from roost.system.errors import ClusterError
from roost_cli.local import lifecycle
from roost_cli.output.display import show, spinner, text
from roost_cli.output.messages import print_json, warn


def down(*, json: bool) -> None:
    """Stop the state directory's cluster. Refuse if the environment names another one."""
    state_dir = StateDir.current()
    lifecycle.check_started_by_up(state_dir)
    named, own = state_dir.get(ADDRESS), state_dir.stored(ADDRESS)
    if named != own:
        raise ClusterError(
            f"{ADDRESS.variable} names the cluster at {named}, which was not started under "
            f"{state_dir.path}: run `roost down` where it was started"
            + (f", or unset {ADDRESS.variable} to stop the one at {own}" if own else "")
        )
    try:
        with spinner("Stopping the cluster"):
            stopped = lifecycle.stop(state_dir)
    except KeyboardInterrupt:
        warn("some instances may still run: run `roost down` again to be sure")
        raise
    if json:
        print_json({"stopped": stopped})
    elif stopped:
        show("Stopped the cluster and every instance that it launched.")
    else:
        show(text(f"No cluster is running under {state_dir.path}."))
