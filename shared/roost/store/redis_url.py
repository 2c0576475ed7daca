"""Parses and checks a Redis URL: plain, TLS, Sentinel or unix socket.

Parsing reads the TLS files that the URL names. No error repeats text that could be the password,
since a typing mistake can put it in any part of the URL.
"""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, unquote, urlencode

from roost.net.addresses import join_address
from roost.system.errors import ClusterError

_URL = re.compile(
    r"(?P<scheme>(?i:rediss?(?:\+sentinel)?|unix))://(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@]*)"
    r"(?P<path>/[^?#]*)?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?"
)
_USAGE = "write redis://:PASSWORD@HOST:PORT, with any of /?#@&% in a password as %XX"
_REDIS_PORT, _SENTINEL_PORT = 6379, 26379
_OPTIONS = ("db", "username", "password", "client_name")
_TLS_FILES = ("ssl_ca_certs", "ssl_ca_data", "ssl_certfile", "ssl_keyfile")
# With this, only the given CA is trusted, and the certificate must have this name, not the host's.
_SERVER_NAME = "ssl_server_name"
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
# Maps each TLS check to the values that turn it on and those that turn it off. The default is on.
_TLS_CHECKS = {
    "ssl_check_hostname": (("true", "yes", "1"), ("false", "no", "0")),
    "ssl_cert_reqs": (("required", "cert_required", "optional"), ("none", "cert_none")),
}
# Options that are accepted and ignored, as a URL shared with other programs often has them. Roost's
# own values must stand: a retry could repeat a write, and a timeout could cut a blocking read
# short.
_OVERRIDDEN = (
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "health_check_interval",
    "retry_on_timeout",
    "max_connections",
    "protocol",
    "decode_responses",
)


class Endpoint(NamedTuple):
    """Where one server listens. With port 0, `host` is the path of a unix socket."""

    host: str
    port: int

    def __str__(self) -> str:
        return join_address(self.host, self.port) if self.port else self.host


@dataclass(frozen=True)
class RedisUrl:
    """A parsed Redis URL. Its `repr` leaves out the parts that may contain a password."""

    # One Redis, or the sentinels that know `master_name`.
    endpoints: tuple[Endpoint, ...]
    master_name: str
    tls: bool
    options: dict[str, str] = field(repr=False)
    _before_query: str = field(repr=False)
    # A unix socket of the same server, to use in place of its port and its TLS.
    local_socket: str = ""

    @classmethod
    def parse(cls, url: str) -> "RedisUrl":
        """Parse a URL, or raise `ClusterError` saying what is wrong with it."""
        if (parts := _URL.fullmatch(url)) is None:
            _refuse(_USAGE)
        scheme, path, name = parts["scheme"].lower(), unquote(parts["path"] or ""), ""
        # Such an @ may end a password that has a / in it, and the hosts would then be part of it.
        if "@" in (parts["path"] or "") and (scheme != "unix" or parts["hosts"]):
            _refuse(_USAGE)
        sentinel, tls = scheme.endswith("+sentinel"), scheme.startswith("rediss")
        options = _parse_options(parts["query"] or "", tls, sentinel)
        username, _, password = map(unquote, (parts["login"] or "").partition(":"))
        endpoints: tuple[Endpoint, ...]
        if scheme == "unix":
            endpoints, db = (Endpoint(path, 0),), ""
        elif sentinel:
            endpoints = tuple(
                _parse_endpoint(each, _SENTINEL_PORT) for each in parts["hosts"].split(",")
            )
            name, _, db = path.strip("/").partition("/")
            if not name:
                _refuse(f"write {scheme}://:PASSWORD@HOST:PORT,HOST:PORT/MASTER_NAME")
        else:
            endpoints, db = (_parse_endpoint(parts["hosts"], _REDIS_PORT),), path.strip("/")
        before_query_options = {"username": username, "password": password, "db": db}
        options = {key: value for key, value in before_query_options.items() if value} | options
        if not re.fullmatch(r"[0-9]{1,9}", options.get("db", "0")):
            _refuse("its database must be a number")
        if tls:
            _load_tls_files(options)
        if _SERVER_NAME in options and (
            "ssl_ca_data" not in options or options.keys() & _TLS_CHECKS
        ):
            _refuse(f"{_SERVER_NAME} needs ssl_ca_certs, and neither {' nor '.join(_TLS_CHECKS)}")
        return cls(endpoints, name, tls, options, url.partition("?")[0])

    @property
    def overridden(self) -> list[str]:
        """The names of the options in this URL that Roost ignores."""
        return [name for name in _OVERRIDDEN if name in self.options]

    @property
    def passwords(self) -> list[str]:
        """Each password, as it is and as a URL spells it."""
        given = [value for name, value in self.options.items() if name.endswith("password")]
        return sorted({*given, *(quote(each, safe="") for each in given)})

    def portable(self) -> str:
        """Return the URL for use on another machine: the CA's text is in it, and not its path."""
        if not self.options:
            return self._before_query
        return f"{self._before_query}?{urlencode(self.options, quote_via=quote)}"

    def settings(self, endpoint: Endpoint, of_sentinel: bool = False) -> dict[str, Any]:
        """Return the keyword arguments of redis-py's client for one endpoint."""
        options = self.options
        prefix = "sentinel_" if of_sentinel else ""
        settings: dict[str, Any] = {
            "host": endpoint.host,
            "port": endpoint.port,
            "unix_socket_path": None if endpoint.port else endpoint.host,
            "username": options.get(f"{prefix}username"),
            "password": options.get(f"{prefix}password"),
            "db": 0 if of_sentinel else int(options.get("db", 0)),
            "client_name": options.get("client_name"),
        }
        if self.local_socket:
            settings["unix_socket_path"] = self.local_socket
        elif self.tls:
            verifies = self._is_check_on("ssl_cert_reqs")
            settings |= {name: options.get(name) for name in _TLS_FILES}
            settings |= {
                "ssl": True,
                "ssl_cert_reqs": "required" if verifies else "none",
                "ssl_check_hostname": verifies and self._is_check_on("ssl_check_hostname"),
            }
        return settings

    def named_context(self) -> ssl.SSLContext | None:
        """Return the TLS context for a URL with `ssl_server_name`, for which redis-py has none."""
        options = self.options
        if _SERVER_NAME not in options or self.local_socket:
            return None
        context = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name = options[_SERVER_NAME]
        context.load_verify_locations(cadata=options["ssl_ca_data"])
        if "ssl_certfile" in options:
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), "")
        return context

    def _is_check_on(self, name: str) -> bool:
        _, off = _TLS_CHECKS[name]
        return self.options.get(name, "").lower() not in off


class _NamedContext(ssl.SSLContext):
    """A context that checks every server against one name, whichever host asyncio has dialled."""

    server_name: str

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


def _parse_endpoint(text: str, default_port: int) -> Endpoint:
    parts = _HOST.fullmatch(text)
    if parts is None or not 0 < (port := int(parts["port"] or default_port)) <= 65535:
        _refuse("a host is HOST:PORT, and only redis+sentinel:// takes several")
    return Endpoint(parts["v6"] or parts["name"] or "localhost", port)


def _parse_options(query: str, tls: bool, sentinel: bool) -> dict[str, str]:
    """Return the query's options that have a value, refusing any that does not apply."""
    known: tuple[str, ...] = _OPTIONS
    if tls:
        known += (*_TLS_FILES, *_TLS_CHECKS, _SERVER_NAME)
    if sentinel:
        known += _SENTINEL_OPTIONS
    options: dict[str, str] = {}
    for position, pair in enumerate(filter(None, query.split("&")), start=1):
        name, _, value = pair.partition("=")
        if name not in known + _OVERRIDDEN:
            # The name could be the rest of a password that has a ? or an & in it.
            if "@" in query:
                _refuse(_USAGE)
            shown = "=" in pair and not any("password" in earlier for earlier in options)
            which = repr(name[:40]) if shown else f"number {position}"
            _refuse(f"option {which} is not one of {', '.join(known)}")
        options[name] = unquote(value)
    for name, (on, off) in _TLS_CHECKS.items():
        if options.get(name, "").lower() not in ("", *on, *off):
            _refuse(f"{name} is {on[0]} or {off[0]}")
    return {name: value for name, value in options.items() if value}


def _load_tls_files(options: dict[str, str]) -> None:
    """Check that the TLS files are usable, and replace the CA's path with its text."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    what = (
        f"ssl_ca_certs ({options['ssl_ca_certs']})" if "ssl_ca_certs" in options else "ssl_ca_data"
    )
    try:
        if "ssl_ca_certs" in options:
            # A bundle may hold a key too, which must not travel with the URL.
            text = Path(options.pop("ssl_ca_certs")).expanduser().read_text("ascii", "ignore")
            found = re.findall(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", text)
            options["ssl_ca_data"] = "\n".join(found)
        if "ssl_ca_data" in options:
            context.load_verify_locations(cadata=options["ssl_ca_data"])
        if "ssl_certfile" in options or "ssl_keyfile" in options:
            what = "ssl_certfile with ssl_keyfile"
            context.load_cert_chain(options.get("ssl_certfile", ""), options.get("ssl_keyfile"), "")
    except (ssl.SSLError, ValueError, TypeError):
        _refuse(f"{what} is not a usable PEM certificate")
    except OSError as error:
        _refuse(f"cannot read {what}: {error.strerror}")


def _refuse(problem: str) -> NoReturn:
    raise ClusterError(f"the Redis URL is not valid: {problem}") from None
