"""Where the proxy listens, its limits, and what a route prefix may be."""

import inspect
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from roost._pickled import public
from roost.core.model.escapes import escaped
from roost.sdk.api.options import check_unknown, whole_number
from roost.state_dir.folder import LOOPBACK

HOST_VARIABLE = "ROOST_SERVE_HOST"
ROUTES_PATH, HEALTH_PATH = "/-/routes", "/-/healthz"
MAX_PREFIX_CHARS = 1024

# Ray's has these, and Roost's takes only their empty values.
_UNSUPPORTED = frozenset(
    {"middlewares", "num_cpus", "root_url"}
    | {"ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"}
)
_ON_THE_HEAD = ("HeadOnly", "EveryNode")
_NOWHERE = ("Disabled", "NoServer")


@public("roost.serve.config")
@dataclass(frozen=True, init=False)
class HTTPOptions:
    """The proxy's settings. A `host` of None starts no proxy, and port 0 takes any free one.

    `max_queued_requests` holds for each deployment that sets no bound of its own.
    """

    host: str | None
    port: int
    root_path: str
    request_timeout_s: float | None
    keep_alive_timeout_s: float
    max_body_bytes: int
    max_queued_requests: int

    def __init__(
        self,
        *,
        host: str | None = "",
        port: int = 8000,
        root_path: str = "",
        request_timeout_s: float | None = None,
        keep_alive_timeout_s: float = 90,
        max_body_bytes: int = 100 * 2**20,
        max_queued_requests: int = 1000,
        location: str | None = None,
        **others: Any,
    ) -> None:
        known = inspect.getfullargspec(HTTPOptions.__init__).kwonlyargs
        for name, value in others.items():
            check_unknown(name, value or None, known, _UNSUPPORTED, TypeError)
        if not isinstance(host, str | None):
            raise TypeError(f"host must be a str such as {LOOPBACK!r}, not {host!r}")
        if host == "":
            host = os.environ.get(HOST_VARIABLE, "").strip() or LOOPBACK
        if not isinstance(root_path, str) or root_path[:1] not in ("", "/"):
            raise ValueError(f"root_path must be empty or start with '/', not {root_path!r}")
        if not root_path.isascii():
            raise ValueError(f"root_path must be ASCII, not {root_path!r}")
        # To Ray, zero and below mean no limit.
        unlimited = (
            request_timeout_s is None or _number("request_timeout_s", request_timeout_s) <= 0
        )
        vars(self).update(
            host=host if wants_proxy(location) else None,
            port=_whole("port", port, 0, 65535),
            root_path=root_path.rstrip("/"),
            request_timeout_s=None if unlimited else request_timeout_s,
            keep_alive_timeout_s=max(_number("keep_alive_timeout_s", keep_alive_timeout_s), 0),
            max_body_bytes=_whole("max_body_bytes", max_body_bytes, 0, 2**31),
            max_queued_requests=_whole("max_queued_requests", max_queued_requests, 1, 2**20),
        )


def checked_http_options(given: object) -> HTTPOptions | None:
    if given is None or isinstance(given, HTTPOptions):
        return given
    if not isinstance(given, Mapping):
        raise TypeError(f"http_options must be a dict or HTTPOptions, not {given!r}")
    return HTTPOptions(**given)


def wants_proxy(location: object) -> bool:
    """Takes Ray's names of a proxy's location, or an enum whose values they are."""
    location = getattr(location, "value", location)
    if location not in (None, *_ON_THE_HEAD, *_NOWHERE):
        raise ValueError(f"a proxy's location is HeadOnly, EveryNode or Disabled, not {location!r}")
    return location not in _NOWHERE


def checked_route_prefix(prefix: object) -> str | None:
    """None is an application that only handles reach."""
    if prefix is None:
        return None
    if not isinstance(prefix, str):
        raise TypeError(f"route_prefix must be a str or None, not {prefix!r}")
    if len(prefix) > MAX_PREFIX_CHARS:
        raise ValueError(
            f"route_prefix is longer than the limit of {MAX_PREFIX_CHARS:,} characters"
        )
    if not prefix.startswith("/"):
        raise ValueError(f"route_prefix {prefix!r} must start with '/'")
    if prefix != "/" and prefix.endswith("/"):
        raise ValueError(f"route_prefix {prefix!r} must not end with '/'")
    if found := re.search(r"[{}?#]", prefix):
        raise ValueError(f"route_prefix {prefix!r} is a plain path, so it cannot hold {found[0]!r}")
    if escaped(prefix) != prefix:
        raise ValueError(f"route_prefix {prefix!r} cannot hold control characters")
    if prefix in (ROUTES_PATH, HEALTH_PATH):
        raise ValueError(f"route_prefix {prefix!r} is the proxy's own")
    return prefix


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise TypeError(f"{name} must be a finite number, not {value!r}")
    return value


def _whole(name: str, value: Any, least: int, most: int) -> int:
    whole_number(least, most)(name, value)
    return int(value)
