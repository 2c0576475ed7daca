"""Builds the script that turns a cloud's machine into a node, and reads its errors back.

The script is this instance's variables, then the cloud's own functions, and then `boot.sh`. Many
can read it, so it holds a single-use ticket and none of the cluster's secrets.
"""

import math
import re
import shlex
from importlib import resources
from pathlib import PurePosixPath
from typing import NamedTuple

from roost.config.launcher.setup import PackedFiles, Setup, give_up_after_s
from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.quantities import GPU
from roost.core.model.spec import ClusterSpec
from roost.kit.script import SCRIPT as BOOTSTRAP
from roost.kit.script import failure_cause
from roost.state_dir.folder import TOKEN
from roost_autoscaler.providers.cloud.container import (
    NODE_FOLDER,
    SIGNAL_RAYLET,
    SetupStep,
    start_steps,
)
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig

# A placeholder for trial launches, as a cluster that is only being checked has no head yet.
TRIAL_JOIN_CONFIG = JoinConfig("head:1", {TOKEN.file: b"none"})
BOOTING = "is booting or running its set-up commands"

_SCRIPT = resources.files(__package__).joinpath("boot.sh").read_text()
_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)
# A placeholder, which the script replaces with the folder that it makes for the secrets.
_FOLDER = PurePosixPath("FOLDER")
# A console offers only text. These match what boot.sh and the raylet print there.
_STOPPED = re.compile(r"roost stopped: (.+)")
_RAYLET_ERROR = re.compile(r"(?:^|: )error: (.+)", re.MULTILINE)
_MAX_LINE_CHARS = 300
_REACH_FIX = "If it could not reach the head, check `roost up --host` and the network's firewall"
_RAYLET_STARTS = "roost is starting the raylet"


class CloudHooks(NamedTuple):
    """One cloud's part of the boot script."""

    # Shell code that defines the functions which the top of boot.sh lists.
    functions: str
    # How long a raylet may take to leave once the script has seen a spot notice.
    spot_grace_s: int


def boot_script(
    launch: LaunchRequest,
    join_config: JoinConfig,
    setup: Setup,
    spec: ClusterSpec,
    hooks: CloudHooks,
) -> str:
    """Return a machine's boot script. The same arguments give the same text."""
    if setup.files and not setup.files.digest:
        raise ProviderError("file_mounts have not been packed. Run `roost apply` on the head")
    container, files = setup.container, setup.files or PackedFiles()
    before_node, in_node = _steps(setup, has_gpus=GPU in launch.node_type.resources)
    steps = before_node + in_node
    words = {
        "user": setup.user,
        "cluster_name": spec.name,
        "setup_timeout_s": math.ceil(spec.launch_timeout_ms / 1000),
        "steps_before_node": len(before_node),
        "container": container.name if container else "",
        "container_program": container.program if container else "",
        "container_folder": NODE_FOLDER,
        "files_digest": files.digest,
        "signal_raylet": SIGNAL_RAYLET,
        "bootstrap": BOOTSTRAP,
    }
    lists = {
        "step_names": [step.name for step in steps],
        "step_commands": [step.command for step in steps],
        "step_on_machine": [str(int(step.on_machine)) for step in steps],
        "step_fixes": [step.fix for step in steps],
        "file_targets": list(files.targets),
        "ticket_environment": _assignments(join_config.ticket_environment(launch)),
        "raylet_environment": _assignments(join_config.environment(_FOLDER)),
        "raylet_arguments": [
            *join_config.arguments(launch),
            f"--preemption-grace={hooks.spot_grace_s}",
            f"--give-up-after={give_up_after_s(spec.provider_settings)}",
        ],
    }
    variables = [f"{name}={shlex.quote(str(word))}" for name, word in words.items()]
    variables += (f"{name}=({shlex.join(items)})" for name, items in lists.items())
    # EC2 leaves little room, so the comments are left out.
    return "\n".join(["#!/bin/bash", *variables, hooks.functions, _COMMENT.sub("", _SCRIPT)])


def ended_itself(machine: str, output: str, where_to_look: str) -> Sighting:
    """Return why a machine's boot script stopped, from as much of its output as is known.

    A set-up command's output may contain secrets, so it is left out.
    """
    stops = _STOPPED.findall(output)
    errors = _RAYLET_ERROR.findall(output.partition(_RAYLET_STARTS)[2])
    summary = ": ".join(line.strip()[:_MAX_LINE_CHARS] for line in stops[-1:] + errors[-1:])
    summary = summary or "a set-up command failed, or the raylet exited"
    fixes = f"{_REACH_FIX}. {where_to_look}" if errors else where_to_look
    detail = f"{machine} ended itself: {summary}. {fixes}"
    return Sighting(Presence.EXITED, detail, known_cause=failure_cause(output))


def _steps(setup: Setup, has_gpus: bool) -> tuple[list[SetupStep], list[SetupStep]]:
    """Return the steps that end with the container's start, if there is one, and the others."""
    steps = []
    for name, command in setup.commands:
        if command is None or "\0" in command:
            raise ProviderError(f"{name} is not text. Put it in quotes")
        steps.append(SetupStep(name, command))
    if not (container := setup.container):
        return [], steps
    first, rest = steps[: container.commands_before], steps[container.commands_before :]
    return (
        [*(step._replace(on_machine=True) for step in first), *start_steps(container, has_gpus)],
        # As under Ray, a command that calls the engine runs outside the container.
        [step._replace(on_machine=step.command.startswith(container.program)) for step in rest],
    )


def _assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]
