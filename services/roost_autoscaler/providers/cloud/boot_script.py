"""Builds the script that turns a cloud's machine into a node, and reads its errors back.

The script is this instance's variables, then the cloud's own functions, and then `boot.sh`.
"""

import base64
import math
import re
import shlex
from importlib import resources
from pathlib import PurePosixPath
from typing import NamedTuple

from roost.config.launcher.setup import Setup, give_up_after_s
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import TOKEN
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig

# A placeholder for trial launches, as a cluster that is only being checked has no head yet.
TRIAL_JOIN_CONFIG = JoinConfig("head:1", {TOKEN.file: b"none"})
UNKNOWN_FAILURE = "a set-up command failed, or the raylet exited"
BOOTING = "is booting or running its set-up commands"

_SCRIPT = resources.files(__package__).joinpath("boot.sh").read_text()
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
    for name, command in setup.commands:
        if command is None or "\0" in command:
            raise ProviderError(f"{name} is not text. Put it in quotes")
    lists = {
        "setup_names": [name for name, _ in setup.commands],
        "setup_commands": [command or "" for _, command in setup.commands],
        "secret_names": list(join_config.secrets),
        "secrets": [base64.b64encode(each).decode() for each in join_config.secrets.values()],
        "raylet_environment": [f"{k}={v}" for k, v in join_config.environment(_FOLDER).items()],
        "raylet_arguments": [
            *join_config.arguments(launch),
            f"--preemption-grace={hooks.spot_grace_s}",
            f"--give-up-after={give_up_after_s(spec.provider_settings)}",
        ],
    }
    timeout_s = math.ceil(spec.launch_timeout_ms / 1000)
    variables = [f"user={shlex.quote(setup.user)}", f"setup_timeout_s={timeout_s}"]
    variables += (f"{name}=({shlex.join(words)})" for name, words in lists.items())
    return "\n".join(["#!/bin/bash", *variables, hooks.functions, _SCRIPT])


def boot_failure(console: str) -> str:
    """Return why the boot script stopped, from its output.

    A set-up command's output may contain secrets, so it is left out.
    """
    stops = _STOPPED.findall(console)
    errors = _RAYLET_ERROR.findall(console.partition(_RAYLET_STARTS)[2])
    summary = ": ".join(line.strip()[:_MAX_LINE_CHARS] for line in stops[-1:] + errors[-1:])
    return f"{summary}. {_REACH_FIX}" if errors else summary
