"""`roost gcs`, `raylet`, `autoscaler` and `dashboard` each run one service in the foreground.

The options become the service's own flags, and its package is run in this process.
"""

import os
import runpy
import sys
import tempfile

from roost.config.quantity import parse_quantity
from roost.config.raylet_flags import raylet_flags
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import ONE, to_units
from roost.local_cluster import process_records, services
from roost.net.addresses import checked_address, is_loopback
from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import ADDRESS, REDIS_URL, STOP_COMMAND, TLS_CERT, TOKEN, StateDir
from roost.state_dir.tls_switch import USE_TLS_VARIABLE, asked_for
from roost_cli.inputs import cluster_file, file_mounts
from roost_cli.inputs.source import ClusterSource
from roost_cli.output.messages import warn
from roost_cli.output.streams import unguarded


def gcs(source: ClusterSource | None, rehearse: bool, **flags: object) -> None:
    if source:
        loaded = cluster_file.load_to_run(source)
        archive = file_mounts.pack(loaded, cluster_file.startable(loaded, rehearse))
        state_dir = StateDir.current()
        # These are checked first: a spec left by a GCS that cannot start would later be taken
        # for a cluster's.
        for setting in (TOKEN, REDIS_URL):
            state_dir.require(setting)
        archive.store(state_dir)
        store_first_spec(state_dir, archive.spec)
    _warn_without_tls(str(flags["host"]))
    _run_service(services.GCS, _arguments(flags))


def autoscaler(**flags: object) -> None:
    _run_service(services.AUTOSCALER, _arguments(flags))


def dashboard(allowed_hosts: list[str], **flags: object) -> None:
    _warn_without_tls(str(flags["host"]))
    arguments = _arguments(flags) + [f"--allow-host={name}" for name in allowed_hosts]
    _run_service(
        services.DASHBOARD, arguments, of_this_state_dir=not _names_a_cluster(flags["address"])
    )


def ray_dashboard(source: ClusterSource | None, allowed_hosts: list[str], **flags: object) -> None:
    """Run a Ray cluster's dashboard, which is no part of the state directory's cluster."""
    arguments = _arguments(flags) + [f"--allow-host={name}" for name in allowed_hosts]
    with tempfile.TemporaryFile() as file:
        if source:
            file.write(cluster_file.load(source).cluster().spec.to_proto().SerializeToString())
            file.seek(0)
            arguments.append(f"--spec={file.fileno()}")
        _run_service(services.DASHBOARD, arguments, of_this_state_dir=False)


def raylet(
    source: ClusterSource | None,
    node_type: str | None,
    head: bool,
    memory: str | None,
    **flags: object,
) -> None:
    """Check the options, and run a raylet. With a cluster file, it offers its node type."""
    if not head and (address := flags["address"] or StateDir.current().get(ADDRESS)):
        checked_address(str(address))
    if memory is not None:
        flags["memory"] = to_units(parse_quantity(memory, "--memory"), "--memory") // ONE
    arguments = _arguments({"head": head, "node_type": node_type})
    if source:
        spec = cluster_file.load_to_run(source).cluster().spec
        name = node_type or (spec.head_type if head else "")
        if name not in spec.types:
            raise InvalidInput(
                f"with --cluster, give --head, or --node-type and one of {', '.join(spec.types)}"
            )
        for flag in ("num_cpus", "num_gpus", "memory", "resources", "labels"):
            if flags.get(flag) is not None:
                raise InvalidInput(f"--cluster says what the node offers, so drop {_flag(flag)}")
        arguments = _arguments({"head": head}) + raylet_flags(spec.types[name])
    arguments += _arguments(flags)
    _run_service(
        services.RAYLET, arguments, of_this_state_dir=not _names_a_cluster(flags["address"])
    )


def _warn_without_tls(host: str) -> None:
    """Warn if a service will take the token from other machines, and has no certificate."""
    if not (is_loopback(host) or StateDir.current().get(TLS_CERT) or asked_for() is False):
        warn(
            f"this listens beyond loopback with no TLS: set {TLS_CERT.variable} and the other "
            f"ROOST_TLS variables, or {USE_TLS_VARIABLE}=0 if that is meant"
        )


def _names_a_cluster(address: object) -> bool:
    """True if an option or the environment names a cluster, in place of the state directory's."""
    return bool(address or os.environ.get(ADDRESS.variable))


def _arguments(flags: dict[str, object]) -> list[str]:
    """Turn options into flags. True is a bare flag, and None or False is left out."""
    return [
        _flag(name) if value is True else f"{_flag(name)}={value}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _run_service(role: str, arguments: list[str], of_this_state_dir: bool = True) -> None:
    """Run the service in this process, with a process record by which `roost down` finds it."""
    state_dir = StateDir.current()
    # Containers may share a state directory, and a pid means nothing outside its container.
    recorded = of_this_state_dir and not state_dir.get(STOP_COMMAND)
    if recorded:
        process_records.record(state_dir, role, os.getpid())
    sys.argv[1:] = arguments
    # A service escapes what it logs, and then adds colours.
    sys.stderr = unguarded(sys.stderr)
    try:
        runpy.run_module(services.module(role), run_name="__main__")
    finally:
        if recorded:
            process_records.forget(state_dir, os.getpid())
