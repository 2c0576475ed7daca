"""`roost down` stops the state directory's cluster and its instances, and deletes its state."""

from roost.local_cluster import process_records, stored_cluster
from roost.state_dir.folder import StateDir
from roost_cli.local import lifecycle
from roost_cli.output.display import show, spinner, text
from roost_cli.output.messages import print_json, warn


def down(*, json: bool) -> None:
    """Stop the state directory's cluster. Refuse if the environment names another one."""
    state_dir = StateDir.current()
    lifecycle.check_can_stop(state_dir, "roost down")
    was_stopped = stored_cluster.exists(state_dir) and not process_records.running(state_dir)
    try:
        with spinner("Stopping the cluster"):
            stopped = lifecycle.stop(state_dir)
    except KeyboardInterrupt:
        warn("some instances may still run: run `roost down` again to be sure")
        raise
    if json:
        print_json({"stopped": stopped})
    elif was_stopped:
        show("Deleted the stopped cluster. No instance that it launched is left.")
    elif stopped:
        show("Stopped the cluster and every instance that it launched.")
    else:
        show(text(f"No cluster is running under {state_dir.path}."))
