"""A node as a container: what to ask the engine for, and how to read what became of it."""

import contextlib
import io
import itertools
import socket
import tarfile
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any
from zlib import crc32

from roost.core.model.quantities import CPU, GPU, MEMORY, ONE
from roost.state_dir.folder import LOOPBACK
from roost.system.failure_summary import last_words
from roost_autoscaler.providers.docker.settings import HOST_NETWORK, ContainerSettings
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig

CLUSTER_LABEL = "roost.cluster-id"
INSTANCE_LABEL = "roost.instance-id"
TYPE_LABEL = "roost.node-type"
GPUS_LABEL = "roost.gpus"

_SECRETS = PurePosixPath("/run/roost")
# It is only a cap. The raylet bounds its store, and spills when /dev/shm is full.
_SHM_WITHOUT_LIMIT_BYTES = 8 * 2**30
# Longer than the raylet's drain, for a `docker stop`.
_STOP_TIMEOUT_S = 30
_NO_PROGRAM_STATUS = 127
_KILLED_STATUS = 137


def name_of(cluster_id: str, instance_id: str) -> str:
    """The engine refuses a second container of one name, which makes a launch idempotent."""
    return f"roost-{crc32(cluster_id.encode()):08x}-{instance_id}"


def pick_gpus(
    launch: LaunchRequest, settings: ContainerSettings, taken: Collection[str]
) -> list[str]:
    """Asked only for a count, the engine would give every container the same devices."""
    count = -(-launch.node_type.resources.get(GPU, 0) // ONE)
    listed = range(len(taken) + count) if settings.gpus is None else settings.gpus
    free = (id for id in dict.fromkeys(map(str, listed)) if id not in taken)
    if len(picked := list(itertools.islice(free, count))) < count:
        raise ProviderError(
            f"the node needs {count} of the GPUs in provider.gpus, and other nodes leave "
            f"{len(picked)} free: list more, or lower the max_workers of the types that have GPUs"
        )
    return picked


def request(
    cluster_id: str,
    launch: LaunchRequest,
    settings: ContainerSettings,
    invitation: JoinConfig,
    gpus: Sequence[str],
) -> dict[str, Any]:
    """The body of the engine's call that creates a container."""
    resources = launch.node_type.resources
    memory_bytes = resources.get(MEMORY, 0) // ONE
    devices = {"DeviceIDs": list(gpus), "Capabilities": [["gpu"]]}
    environment = invitation.environment(_SECRETS)
    if not gpus:
        # CUDA images set it to `all`, which an engine whose default runtime is NVIDIA's obeys.
        environment["NVIDIA_VISIBLE_DEVICES"] = "void"
    return {
        "Image": settings.image,
        "Entrypoint": ["python", "-P", "-m", "roost_raylet"],
        "Cmd": invitation.arguments(launch),
        "Env": [f"{name}={value}" for name, value in environment.items()],
        # On the host's network it would have the host's name, and its pids would be taken for
        # the host's.
        "Hostname": launch.instance_id,
        "StopTimeout": _STOP_TIMEOUT_S,
        "Labels": {
            CLUSTER_LABEL: cluster_id,
            INSTANCE_LABEL: launch.instance_id,
            TYPE_LABEL: launch.node_type.name,
            GPUS_LABEL: ",".join(gpus),
        },
        # To the engine, a limit of 0 is none.
        "HostConfig": {
            "NanoCpus": resources.get(CPU, 0) * 10**9 // ONE,
            "Memory": memory_bytes,
            "MemorySwap": memory_bytes,
            "ShmSize": memory_bytes or _SHM_WITHOUT_LIMIT_BYTES,
            "DeviceRequests": [devices] if gpus else [],
            "NetworkMode": settings.network,
            "ExtraHosts": _hosts(launch, invitation) if settings.network == HOST_NETWORK else [],
            "Binds": settings.volumes,
            "Init": True,
            "SecurityOpt": ["no-new-privileges:true"],
            "LogConfig": {"Type": "local"},
        },
    }


def _hosts(launch: LaunchRequest, invitation: JoinConfig) -> list[str]:
    """On the host's network its own name needs an entry, and any entry drops the host's own."""
    addresses, head = {launch.instance_id: LOOPBACK}, invitation.address.rpartition(":")[0]
    with contextlib.suppress(OSError):
        if (address := socket.gethostbyname(head)) != head:
            addresses[head] = address
    return [f"{name}:{address}" for name, address in addresses.items()]


def secrets_archive(invitation: JoinConfig) -> bytes:
    """To unpack at the container's root. The image's user is unknown, so any may read them."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        folder = tarfile.TarInfo(str(_SECRETS.relative_to("/")))
        folder.type, folder.mode = tarfile.DIRTYPE, 0o555
        tar.addfile(folder)
        for name, content in invitation.secrets.items():
            entry = tarfile.TarInfo(f"{folder.name}/{name}")
            entry.size, entry.mode = len(content), 0o444
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def gpus_of(listed: dict[str, Any]) -> set[str]:
    return set(filter(None, listed["Labels"].get(GPUS_LABEL, "").split(",")))


def ran_out_of_memory(state: dict[str, Any]) -> bool:
    """OOMKilled alone may be about a worker, long ago."""
    return bool(state["OOMKilled"] and state["ExitCode"] == _KILLED_STATUS)


def exit_words(state: dict[str, Any], last_line: str) -> str:
    """`state` is from an inspection of the container."""
    status = state["ExitCode"]
    words = f"its container exited with status {status}"
    if ran_out_of_memory(state):
        return f"{words} (OOMKilled): give its node type more memory"
    # The engine can miss the kernel's notice.
    if status == _KILLED_STATUS:
        return f"{words} (SIGKILL): unless someone killed it, give its node type more memory"
    if said := last_words(state["Error"] or last_line):
        words += f": {said}"
    if status == _NO_PROGRAM_STATUS or "No module named" in said:
        words += ". The image needs Roost, installed for the `python` on its PATH"
    return words
