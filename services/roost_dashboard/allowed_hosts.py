"""Decides which Host and Origin headers the dashboard accepts.

This stops DNS rebinding, in which another site points a name of its own at this machine.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable

from roost.core.model.errors import InvalidInput

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")


class AllowedHosts:
    """The dashboard's names: this machine's own, and those given by --allow-host or --url."""

    def __init__(self, listening_on: str, allowed: Iterable[str] = ()) -> None:
        self._allowed = {_checked_name(name) for name in allowed}
        self._own = {"localhost", socket.gethostname().lower(), listening_on.lower()}

    def accepts_host(self, host: str) -> bool:
        """True if a Host header has a known name or an IP address, which no site can rebind.

        Any port is accepted, as a forwarded port differs from the dashboard's.
        """
        name = _hostname_in(host)
        return name in self._own or name in self._allowed or _is_ip_address(name)

    def accepts_origin(self, origin: str, host: str) -> bool:
        """True if the page that sent a request is the dashboard's own, or its proxy's."""
        scheme, _, authority = origin.lower().partition("://")
        if scheme not in ("http", "https"):
            return False
        # A proxy may put the dashboard's own name in Host, and leave the public one here.
        proxied = _hostname_in(authority) in self._allowed - {_hostname_in(host)}
        return proxied or authority == host.lower()


def _checked_name(host: str) -> str:
    if not (name := _hostname_in(host)):
        raise InvalidInput(f"--allow-host takes one name, like roost.example.com, and not {host!r}")
    return name


def _hostname_in(authority: str) -> str:
    """Return the host of HOST or HOST:PORT in lower case, or "" for any other text."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
