"""Builds and checks network addresses and URLs, and finds the address that others can reach."""

import re
import socket

from roost.core.model.errors import InvalidInput
from roost.system.errors import Unavailable

_URL = r"https?://(\[[0-9a-fA-F:.]+\]|[\w.-]+)(:[0-9]{1,5})?(/[\w.~%:/-]*)?"

_EVERY_INTERFACE = ("0.0.0.0", "::")
# The value of a raylet's --host that means: this machine's address on the route to the head.
TOWARD_HEAD = "auto"


def is_loopback(host: str) -> bool:
    """True if only this machine can reach the host. Of names, only `localhost` is relied on."""
    return re.fullmatch(r"localhost|::1|\[::1\]|127(\.[0-9]+){3}", host) is not None


def join_address(host: str, port: int) -> str:
    """Return HOST:PORT, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def advertised_address(host: str, port: int) -> str:
    """Return where others reach a server that listens on this host and port."""
    return join_address(socket.gethostname() if host in _EVERY_INTERFACE else host, port)


def host_toward(address: str) -> str:
    """Return this machine's IP address on the route to another. No packet is sent."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
        # IPv4 is preferred.
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"there is no route to {address}: {error}") from None


def web_url(host: str, port: int, tls: bool) -> str:
    """Return the URL at which others reach an HTTP server that listens on this host and port."""
    return f"{'https' if tls else 'http'}://{advertised_address(host, port)}"


def checked_url(url: str) -> str:
    """Return the value of --url without a final slash, or raise `InvalidInput`.

    The error does not repeat the URL, as it may contain a secret.
    """
    if not re.fullmatch(_URL, url, re.ASCII):
        raise InvalidInput("--url must be like https://example.com, with no password or query")
    return url.rstrip("/")


def checked_address(address: str) -> str:
    """Return the address if it is HOST:PORT, or raise `InvalidInput`.

    The error does not repeat the address, as it may be the dashboard's link with its key.
    """
    if not re.fullmatch(r"[^/\s]+:[0-9]+", address):
        raise InvalidInput("the cluster's address is not HOST:PORT: `roost up` prints the head's")
    return address
