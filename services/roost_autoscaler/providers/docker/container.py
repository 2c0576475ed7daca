"""Builds the request for a node's container, and describes how a container ended.

The Docker provider calls these functions. None of them calls the engine.
"""

import contextlib
import io
import itertools
import math
import socket
import tarfile
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any
from zlib import crc32

from roost.core.model.quantities import CPU, GPU, MEMORY, ONE
from roost.kit import script
from roost.kit.bootstrap import CONTAINER_FOLDER
from roost.state_dir.folder import LOOPBACK
from roost.system.failure_summary import summarize_failure
from roost_autoscaler.providers.docker.settings import HOST_NETWORK, ContainerSettings
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig

CLUSTER_LABEL = "roost.cluster-id"
INSTANCE_LABEL = "roost.instance-id"
TYPE_LABEL = "roost.node-type"
GPUS_LABEL = "roost.gpus"

_SECRETS = PurePosixPath("/run/roost")
# The size of /dev/shm for a node with no memory limit. It is only a cap: the raylet bounds its
# object store, and spills when /dev/shm is full.
_SHM_WITHOUT_LIMIT_BYTES = 8 * 2**30
# How long `docker stop` waits, which is longer than the raylet's drain.
_STOP_TIMEOUT_S = 30
_NO_PROGRAM_STATUS = 127
_KILLED_STATUS = 137


def name_of(cluster_id: str, instance_id: str) -> str:
    """Return an instance's container name. Names are unique, so a launch is idempotent."""
    return f"roost-{crc32(cluster_id.encode()):08x}-{instance_id}"


def pick_gpus(
    launch: LaunchRequest, settings: ContainerSettings, taken: Collection[str]
) -> list[str]:
    """Choose the GPUs for a node from those that are not `taken`.

    Asked only for a count, the engine would give every container the same devices.
    """
    count = math.ceil(launch.node_type.resources.get(GPU, 0) / ONE)
    listed = range(len(taken) + count) if settings.gpus is None else settings.gpus
    free = (id for id in dict.fromkeys(map(str, listed)) if id not in taken)
    picked = list(itertools.islice(free, count))
    if len(picked) < count:
        raise ProviderError(
            f"the node needs {count} of the GPUs in provider.gpus, and other nodes leave "
            f"{len(picked)} free: list more, or lower the max_workers of the types that have GPUs"
        )
    return picked


def request(
    cluster_id: str,
    launch: LaunchRequest,
    settings: ContainerSettings,
    join_config: JoinConfig,
    gpus: Sequence[str],
) -> dict[str, Any]:
    """Return the body of the engine's call that creates a node's container."""
    resources = launch.node_type.resources
    memory_bytes = resources.get(MEMORY, 0) // ONE
    devices = {"DeviceIDs": list(gpus), "Capabilities": [["gpu"]]}
    environment = join_config.environment(_SECRETS)
    if not gpus:
        # CUDA images set it to `all`, which an engine whose default runtime is NVIDIA's obeys.
        environment["NVIDIA_VISIBLE_DEVICES"] = "void"
    return {
        "Image": settings.image,
        "Entrypoint": script.raylet_command([]),
        "Cmd": [*join_config.arguments(launch), f"--give-up-after={settings.give_up_after_s}"],
        "Env": [f"{name}={value}" for name, value in environment.items()],
        # On the host's network the container would otherwise have the host's name, and its pids
        # would be taken for the host's.
        "Hostname": launch.instance_id,
        "StopTimeout": _STOP_TIMEOUT_S,
        "Labels": {
            CLUSTER_LABEL: cluster_id,
            INSTANCE_LABEL: launch.instance_id,
            TYPE_LABEL: launch.node_type.name,
            GPUS_LABEL: ",".join(gpus),
        },
        # The engine reads a limit of 0 as no limit.
        "HostConfig": {
            "NanoCpus": resources.get(CPU, 0) * 10**9 // ONE,
            "Memory": memory_bytes,
            "MemorySwap": memory_bytes,
            "ShmSize": memory_bytes or _SHM_WITHOUT_LIMIT_BYTES,
            "DeviceRequests": [devices] if gpus else [],
            "NetworkMode": settings.network,
            "ExtraHosts": _extra_hosts(launch, join_config)
            if settings.network == HOST_NETWORK
            else [],
            "Binds": settings.volumes,
            "Init": True,
            "SecurityOpt": ["no-new-privileges:true"],
            "LogConfig": {"Type": "local"},
        },
    }


def _extra_hosts(launch: LaunchRequest, join_config: JoinConfig) -> list[str]:
    """Return the /etc/hosts entries for a container on the host's network.

    The container's own name needs an entry. Adding any entry drops those of the host, so the head's
    name and the autoscaler's need one too.
    """
    addresses = {launch.instance_id: LOOPBACK}
    for service in filter(None, (join_config.address, join_config.kit_address)):
        name = service.rpartition(":")[0]
        with contextlib.suppress(OSError):
            if (address := socket.gethostbyname(name)) != name:
                addresses[name] = address
    return [f"{name}:{address}" for name, address in addresses.items()]


def added_files(join_config: JoinConfig) -> bytes:
    """Return a tar archive to unpack at the container's root: the secrets, and room for a kit.

    The image's user is unknown, so every user in the container may use them.
    """
    folders = {str(_SECRETS): 0o555, CONTAINER_FOLDER: 0o777, script.UNKNOWN_USERS_PACKAGES: 0o777}
    files = {f"{_SECRETS}/{name}": (each, 0o444) for name, each in join_config.secrets.items()}
    files[script.COMMAND_PATH] = script.roost_command(join_config.address).encode(), 0o555
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, mode in folders.items():
            entry = tarfile.TarInfo(path.removeprefix("/"))
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
        for path, (content, mode) in files.items():
            entry = tarfile.TarInfo(path.removeprefix("/"))
            entry.size, entry.mode = len(content), mode
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def gpus_of(listed: dict[str, Any]) -> set[str]:
    """Return the GPUs of a container, given its entry in the engine's list."""
    return set(filter(None, listed["Labels"].get(GPUS_LABEL, "").split(",")))


def ran_out_of_memory(state: dict[str, Any]) -> bool:
    """True if the raylet was killed for memory. OOMKilled alone may be about an earlier worker."""
    return bool(state["OOMKilled"] and state["ExitCode"] == _KILLED_STATUS)


def exit_message(state: dict[str, Any], last_line: str) -> str:
    """Describe why a container ended, given its inspected `state` and its last line of output."""
    status = state["ExitCode"]
    message = f"its container exited with status {status}"
    if ran_out_of_memory(state):
        return f"{message} (OOMKilled): give its node type more memory"
    # The engine can miss the kernel's notice of an out-of-memory kill.
    if status == _KILLED_STATUS:
        return f"{message} (SIGKILL): unless someone killed it, give its node type more memory"
    if summary := summarize_failure(state["Error"] or last_line):
        message += f": {summary}"
    if status == _NO_PROGRAM_STATUS:
        message += ". The image needs /bin/sh"
    return message
