"""`roost run` runs a script, on the current cluster or on a throwaway one of its own.

Without --cluster, the script replaces this process. With it, the script is a child, and the cluster
ends when the script does.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from roost.core.model.errors import InvalidInput
from roost.local_cluster import services
from roost.state_dir.folder import StateDir
from roost_cli.inputs.source import ClusterSource
from roost_cli.signals import Terminated, exit_status, replace_process


def run(
    script: str,
    arguments: Sequence[str],
    *,
    source: ClusterSource | None,
    as_ray: bool,
    is_module: bool = False,
) -> int:
    if is_module:
        program = ["-m", script]
    elif os.path.exists(script):
        program = [f"./{script}" if script[0] == "-" else script]
    else:
        raise InvalidInput(f"there is no script {script}")
    wrapper = ["-m", "roost.ray_compat.as_ray"] if as_ray else []
    command = [sys.executable, *wrapper, *program, *arguments]
    if source is None:
        with _reporting_node_changes(dict(os.environ)):
            replace_process(command)
    return _run_on_own_cluster(command, source)


def _run_on_own_cluster(command: list[str], source: ClusterSource) -> int:
    """Run the script on a throwaway cluster, once that has its minimum of workers."""
    from roost_cli.inputs import cluster_file
    from roost_cli.local import lifecycle

    spec = cluster_file.startable(cluster_file.load_to_run(source), local=True)
    with lifecycle.throwaway(spec) as cluster:
        from roost_cli.output.display import spinner

        with spinner("Starting a throw-away cluster"):
            cluster.wait_until_ready()
        if any(bounds.minimum for bounds in spec.bounds.values()):
            from roost_cli.control.client import ControlClient
            from roost_cli.local import readiness

            client = ControlClient.of_state_dir(cluster.state_dir)
            readiness.wait_for_workers(cluster, client, quiet=not sys.stderr.isatty())
            client.close()
        with _reporting_node_changes(services.environment(cluster.state_dir)):
            return _run_script(command, cluster.state_dir)


@contextlib.contextmanager
def _reporting_node_changes(environment: dict[str, str]) -> Iterator[None]:
    """On a terminal, have a child process report nodes that come and go during the block.

    The child ends when its stdin closes. That pipe is inheritable, so if a script replaces this
    process, the reports go on until the script ends.
    """
    if not sys.stderr.isatty():
        yield
        return
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "roost_cli.control.node_changes"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        if watcher.stdin:
            os.set_inheritable(watcher.stdin.fileno(), True)
        yield


def _run_script(command: list[str], state_dir: StateDir) -> int:
    """Run the script as a child, pass signals on to it, and return its exit status."""
    from roost.local_cluster import process_records
    from roost.local_cluster.teardown import GRACE_S

    environment = services.environment(state_dir)
    # The script can call `roost`, even if its environment was never activated.
    scripts_folder = os.path.dirname(sys.executable)
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts_folder])
    # On a terminal the script must share this process's group in order to read it, and so gets
    # Ctrl-C by itself. Elsewhere it has its own, so that a signal to ours reaches it only once.
    terminal = next((fd for fd in (0, 1, 2) if os.isatty(fd)), None)
    script = subprocess.Popen(
        command, env=environment, process_group=0 if terminal is None else None
    )
    # The supervisor ends the script if this process is killed.
    process_records.record(state_dir, services.SCRIPT, script.pid)

    def interrupt(number: int, frame: object) -> None:
        if terminal is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, number)
        elif not _in_foreground(terminal):
            script.send_signal(number)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        return exit_status(script.wait())
    except Terminated:
        process_records.stop_with_descendants(
            process_records.running(state_dir, services.SCRIPT), GRACE_S
        )
        return exit_status(script.wait())
    finally:
        signal.signal(signal.SIGINT, previous)


def _in_foreground(terminal: int) -> bool:
    """True if this process's group is the one that gets the terminal's Ctrl-C."""
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # The terminal belongs to another session.
        return False
