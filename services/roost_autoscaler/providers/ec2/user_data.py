"""The user data that makes an instance a node, and what it leaves on the console if it cannot."""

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
# The script puts its own folder in place of this.
_FOLDER = PurePosixPath("FOLDER")
# A spot notice comes 120 s ahead, and the script looks for it every 5 s.
_SPOT_GRACE_S = 100
_GZIP_MARK = b"\x1f\x8b"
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
    invitation: JoinConfig,
    setup: Setup,
    patience: PowerOffTimeouts,
    theirs: bytes,
) -> bytes:
    """The same arguments give the same bytes, as a repeated client token requires."""
    content = _script(launch, invitation, setup, patience).encode()
    if theirs:
        content = _together(theirs, content)
    if len(content) > MAX_BYTES:
        content = gzip.compress(content, mtime=0)
    if len(content) > MAX_BYTES:
        raise ProviderError(
            f"the user data is {len(content):,} bytes when compressed, and EC2 allows "
            f"{MAX_BYTES:,}. Move some of the set-up commands or UserData into the image"
        )
    return content


def last_words(console: str) -> str:
    """Why the script stopped. A set-up command's output may hold secrets, so it is left out."""
    stops = _STOPPED.findall(console)
    errors = _RAYLET_ERROR.findall(console.partition(_RAYLET_STARTS)[2])
    words = ": ".join(line.strip()[:_MAX_LINE_CHARS] for line in stops[-1:] + errors[-1:])
    return f"{words}. {_REACH_FIX}" if errors else words


def _script(
    launch: LaunchRequest, invitation: JoinConfig, setup: Setup, patience: PowerOffTimeouts
) -> str:
    for name, command in setup.commands:
        if command is None or "\0" in command:
            raise ProviderError(f"{name} is not text. Put it in quotes")
    lists = {
        "setup_names": [name for name, _ in setup.commands],
        "setup_commands": [command or "" for _, command in setup.commands],
        "secret_names": list(invitation.secrets),
        "secrets": [base64.b64encode(each).decode() for each in invitation.secrets.values()],
        "raylet_environment": [f"{k}={v}" for k, v in invitation.environment(_FOLDER).items()],
        "raylet_arguments": [
            *invitation.arguments(launch),
            f"--preemption-grace={_SPOT_GRACE_S}",
            f"--give-up-after={patience.for_cluster_s}",
        ],
    }
    variables = [f"user={shlex.quote(setup.user)}", f"setup_timeout_s={patience.for_setup_s}"]
    variables += (f"{name}=({shlex.join(words)})" for name, words in lists.items())
    return "\n".join(["#!/bin/bash", *variables, _SCRIPT])


def _together(theirs: bytes, ours: bytes) -> bytes:
    """cloud-init runs scripts in the order of their file names, and ours never returns."""
    if theirs.startswith(_GZIP_MARK):
        theirs = gzip.decompress(theirs)
    # It tells what a text/plain part is by its first line, as it would if that came alone.
    own = message_from_bytes(theirs)
    first = own if own.is_multipart() else _part("plain", "own", theirs)
    parts = [first, _part("x-shellscript", "zz-roost", ours)]
    return MIMEMultipart(boundary="roost-user-data", _subparts=parts).as_bytes()


def _part(subtype: str, file_name: str, content: bytes) -> Message:
    part = MIMENonMultipart("text", subtype, charset="utf-8")
    part.add_header("Content-Transfer-Encoding", "base64")
    part.add_header("Content-Disposition", "attachment", filename=file_name)
    part.set_payload(base64.encodebytes(content).decode())
    return part
