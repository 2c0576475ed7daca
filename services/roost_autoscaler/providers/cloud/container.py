"""Builds the commands by which a machine starts the container of a launcher file's `docker`."""

import re
import shlex
from typing import NamedTuple

from roost.config.launcher.container import NodeContainer

# Where the node keeps its secrets and its kit, inside the container.
NODE_FOLDER = "/var/lib/roost-node"
# Sends the raylet one SIGTERM however often it runs, since a second would cut its drain short. $0
# is the node's folder.
SIGNAL_RAYLET = 'mv "$0/pid" "$0/signalled" && kill -TERM "$(<"$0/signalled")"'

# The container's first process. A machine that shuts down stops its containers at once, so this
# passes the signal on, and stays until the raylet has left.
_KEEPER = (
    f'leave() {{ {SIGNAL_RAYLET}; while kill -0 "$(<"$0/signalled")"; do sleep 1; done; exit; }}; '
    "trap leave TERM; while :; do sleep 3600 & wait $!; done"
)
_STOP_TIMEOUT_S = 150
# Half of the memory, as a machine's own /dev/shm has. Docker's default is 64 MB.
_SHARED_MEMORY = "--shm-size=$(($(getconf _PHYS_PAGES) * $(getconf PAGE_SIZE) / 2))"
_ALL_GPUS = {"docker": "--gpus=all", "podman": "--device=nvidia.com/gpu=all"}


class SetupStep(NamedTuple):
    """One command of a machine's set-up, with what messages call it."""

    name: str
    command: str
    # True if it runs on the machine itself, even where there is a container.
    on_machine: bool = False
    fix: str = ""


def start_steps(container: NodeContainer, has_gpus: bool) -> list[SetupStep]:
    """Return the steps that pull the image and start the container, as the set-up's user."""
    program, image = container.program, shlex.quote(container.image)
    own = " ".join(container.run_options)
    options = [f"--name={shlex.quote(container.name)}", f"--stop-timeout={_STOP_TIMEOUT_S}"]
    options += ("-e LC_ALL=C.UTF-8", "-e LANG=C.UTF-8")
    if not re.search(r"--net(work)?[= ]+host", own):
        options.append("--net=host")
    if container.sizes_shared_memory and not re.search("--shm-size|--ipc", own):
        options.append(_SHARED_MEMORY)
    run_fix = "Check docker.run_options, and that the image has bash"
    if has_gpus and container.passes_gpus and not re.search("--gpus|--runtime|nvidia.com/", own):
        options.append(_ALL_GPUS[program])
        run_fix += " and the machine NVIDIA's driver and container toolkit"
    keeper = shlex.join(["bash", "-c", _KEEPER, NODE_FOLDER])
    unless_there = (
        "" if container.always_pull else f"{program} image inspect {image} &>/dev/null || "
    )
    return [
        SetupStep(
            f"`{program} version`",
            f"{program} version >/dev/null",
            True,
            f"Install {program} in the machine's image or in initialization_commands, and let "
            "auth.ssh_user use it",
        ),
        SetupStep(
            f"`{program} pull {container.image}`",
            f"{unless_there}{program} pull --quiet {image}",
            True,
            "Check the image's name, and log in to its registry in initialization_commands",
        ),
        SetupStep(
            f"`{program} run`",
            f"{program} run --rm -dit {' '.join(options)} {own} {image} {keeper}",
            True,
            run_fix,
        ),
    ]
