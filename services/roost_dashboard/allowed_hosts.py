"""The names under which the dashboard answers, and the pages that may ask it."""

import ipaddress
import re
import socket
from collections.abc import Iterable

from roost.core.model.errors import InvalidInput

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")


class AllowedHosts:
    """Another site can point a name of its own at this machine, so names must be known."""

    def __init__(self, listening_on: str, allowed: Iterable[str] = ()) -> None:
        self._allowed = {_checked(name) for name in allowed}
        self._own = {"localhost", socket.gethostname().lower(), listening_on.lower()}

    def accepts_host(self, host: str) -> bool:
        """With any port, as a forwarded one differs. No site can make an IP address its own."""
        name = _name_in(host)
        return name in self._own or name in self._allowed or _is_ip_address(name)

    def accepts_origin(self, origin: str, host: str) -> bool:
        scheme, _, authority = origin.lower().partition("://")
        if scheme not in ("http", "https"):
            return False
        # A proxy may put the dashboard's own name in Host, and leave the public one here.
        proxied = _name_in(authority) in self._allowed - {_name_in(host)}
        return proxied or authority == host.lower()


def _checked(host: str) -> str:
    if not (name := _name_in(host)):
        raise InvalidInput(f"--allow-host takes one name, like roost.example.com, and not {host!r}")
    return name


def _name_in(authority: str) -> str:
    """Empty unless it is a host, with or without a port."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
