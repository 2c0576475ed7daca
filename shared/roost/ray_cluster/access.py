"""Checks a Ray cluster's address, and finds the token and TLS files that Ray itself would use.

It reads the RAY_ environment variables and ~/.ray/auth_token.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import grpc

from roost.core.model.errors import InvalidInput

GCS_PORT = 6379
TOKEN_SOURCES = "set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, or put it in ~/.ray/auth_token"
WHICH_ADDRESS = f"--ray takes the head's GCS address, as in HOST:{GCS_PORT}"
LOCAL_PORT = "A script's own ray.init() picks a port at random: see --gcs-address in `ps axww`"

_ADDRESS = re.compile(r"(?P<host>[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?")
_SCHEMES = {"ray": "Ray Client's", "http": "the dashboard's", "https": "the dashboard's"}
_TLS_FILES = ("RAY_TLS_CA_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_SERVER_CERT")
_MAX_FILE_BYTES = 2**20


class Token(NamedTuple):
    """Ray's token, and the variable or file that it came from. Its repr hides the secret."""

    secret: str
    source: str

    def __repr__(self) -> str:
        return f"the token from {self.source}"


def checked_address(address: str) -> str:
    """Return the address as HOST:PORT, or raise.

    The error does not repeat a bad address, since a URL may hold a password.
    """
    scheme, is_url, _ = address.partition("://")
    if is_url and scheme in _SCHEMES:
        raise InvalidInput(f"a {scheme}:// address is {_SCHEMES[scheme]}; {WHICH_ADDRESS}")
    match = _ADDRESS.fullmatch(address.strip())
    if match is None:
        raise InvalidInput(f"that is not a host and a port; {WHICH_ADDRESS}")
    if match["port"] is None:
        raise InvalidInput(f"{match['host']} has no port; {WHICH_ADDRESS}. {LOCAL_PORT}")
    if not 0 < int(match["port"]) < 2**16:
        raise InvalidInput(f"{match['port']} is not a port; {WHICH_ADDRESS}")
    return match[0]


def find_token() -> Token | None:
    """Return Ray's token, or None if there is none.

    It looks in Ray's order: the variable, the file that a variable names, and the default file.
    """
    default = Path(os.path.expanduser("~/.ray/auth_token"))
    if secret := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        source = "RAY_AUTH_TOKEN"
    elif path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        secret, source = _text(_read(path, "RAY_AUTH_TOKEN_PATH")), path
    elif default.exists():
        secret, source = _text(_read(str(default), "Ray's token file")), str(default)
    else:
        return None
    if not re.fullmatch(r"[ -~]+", secret):
        raise InvalidInput(f"Ray's token in {source} is empty, or is not one line of ASCII")
    return Token(secret, source)


def tls_credentials() -> grpc.ChannelCredentials | None:
    """Return credentials from the RAY_TLS_ files, or None unless RAY_USE_TLS is set.

    In Ray both ends check each other, so its server certificate serves as the client's too.
    """
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    if missing := [name for name in _TLS_FILES if not os.environ.get(name)]:
        raise InvalidInput(f"RAY_USE_TLS is set, so set {' and '.join(missing)} too")
    return grpc.ssl_channel_credentials(*(_read(os.environ[name], name) for name in _TLS_FILES))


def _read(path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"{what} is {path}, which cannot be read: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"{what} is {path}, which is larger than 1 MiB")
    return content


def _text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace").strip()
