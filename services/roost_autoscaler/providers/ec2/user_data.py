"""Builds the user data that turns an EC2 machine into a node, and reads its errors back.

The user data is `boot.sh` with this instance's variables before it, secrets included. The script
reports why it stopped on the machine's console.
"""

import base64
import gzip
import re
import shlex
from email import message_from_bytes
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.nonmultipart import MIMENonMultipart
from importlib import resources
from pathlib import PurePosixPath
from typing import NamedTuple

from roost.config.launcher.aws import Setup
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError
from roost_autoscaler.providers.join_config import JoinConfig

MAX_BYTES = 16 * 1024

_SCRIPT = resources.files(__package__).joinpath("boot.sh").read_text()
# A placeholder, which the script replaces with the folder that it makes for the secrets.
_FOLDER = PurePosixPath("FOLDER")
# A spot notice comes 120 s ahead, and the script looks for it every 5 s.
_SPOT_GRACE_S = 100
_GZIP_MARK = b"\x1f\x8b"
# A console offers only text. These match what boot.sh and the raylet print there.
_STOPPED = re.compile(r"roost stopped: (.+)")
_RAYLET_ERROR = re.compile(r"(?:^|: )error: (.+)", re.MULTILINE)
_MAX_LINE_CHARS = 300
_REACH_FIX = "If it could not reach the head, check `roost up --host` and the security groups"
_RAYLET_STARTS = "roost is starting the raylet"


class PowerOffTimeouts(NamedTuple):
    """How long an instance waits before it powers itself off."""

    for_setup_s: int
    for_cluster_s: int


def user_data(
    launch: LaunchRequest,
    join_config: JoinConfig,
    setup: Setup,
    timeouts: PowerOffTimeouts,
    own_user_data: bytes,
) -> bytes:
    """Return a machine's user data. `own_user_data` is the user's, which runs first.

    The same arguments give the same bytes, as a repeated client token requires.
    """
    content = _script(launch, join_config, setup, timeouts).encode()
    if own_user_data:
        content = _multipart(own_user_data, content)
    if len(content) > MAX_BYTES:
        content = gzip.compress(content, mtime=0)
    if len(content) > MAX_BYTES:
        raise ProviderError(
            f"the user data is {len(content):,} bytes when compressed, and EC2 allows "
            f"{MAX_BYTES:,}. Move some of the set-up commands or UserData into the image"
        )
    return content


def boot_failure(console: str) -> str:
    """Return why the boot script stopped, from the console's output.

    A set-up command's output may contain secrets, so it is left out.
    """
    stops = _STOPPED.findall(console)
    errors = _RAYLET_ERROR.findall(console.partition(_RAYLET_STARTS)[2])
    summary = ": ".join(line.strip()[:_MAX_LINE_CHARS] for line in stops[-1:] + errors[-1:])
    return f"{summary}. {_REACH_FIX}" if errors else summary


def _script(
    launch: LaunchRequest, join_config: JoinConfig, setup: Setup, timeouts: PowerOffTimeouts
) -> str:
    """Return the boot script, with this launch's settings as shell variables at its top."""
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
            f"--preemption-grace={_SPOT_GRACE_S}",
            f"--give-up-after={timeouts.for_cluster_s}",
        ],
    }
    variables = [f"user={shlex.quote(setup.user)}", f"setup_timeout_s={timeouts.for_setup_s}"]
    variables += (f"{name}=({shlex.join(summary)})" for name, summary in lists.items())
    return "\n".join(["#!/bin/bash", *variables, _SCRIPT])


def _multipart(own_user_data: bytes, script: bytes) -> bytes:
    """Combine the user's user data and our script into one MIME message.

    cloud-init runs scripts in the order of their file names. Ours never returns, so it is named to
    run last.
    """
    if own_user_data.startswith(_GZIP_MARK):
        own_user_data = gzip.decompress(own_user_data)
    # cloud-init detects a text/plain part's type from its first line, as if it came alone.
    message = message_from_bytes(own_user_data)
    first = message if message.is_multipart() else _part("plain", "own", own_user_data)
    parts = [first, _part("x-shellscript", "zz-roost", script)]
    return MIMEMultipart(boundary="roost-user-data", _subparts=parts).as_bytes()


def _part(subtype: str, file_name: str, content: bytes) -> Message:
    part = MIMENonMultipart("text", subtype, charset="utf-8")
    part.add_header("Content-Transfer-Encoding", "base64")
    part.add_header("Content-Disposition", "attachment", filename=file_name)
    part.set_payload(base64.encodebytes(content).decode())
    return part
