"""Builds an EC2 machine's user data, from Roost's boot script and the user's own user data."""

import base64
import gzip
from email import message_from_bytes
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.nonmultipart import MIMENonMultipart
from importlib import resources

from roost_autoscaler.providers.cloud.boot_script import CloudHooks
from roost_autoscaler.providers.interface import ProviderError

MAX_BYTES = 16 * 1024
# A spot notice comes 120 s ahead.
HOOKS = CloudHooks(resources.files(__package__).joinpath("hooks.sh").read_text(), spot_grace_s=100)

_GZIP_MARK = b"\x1f\x8b"


def user_data(script: str, own_user_data: bytes) -> bytes:
    """Return a machine's user data. `own_user_data` is the user's, which runs first.

    The same arguments give the same bytes, as a repeated client token requires.
    """
    content = script.encode()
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
