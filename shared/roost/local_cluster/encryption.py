"""Decides whether a cluster that is starting uses TLS, for the supervisor and compose's set-up.

Every start of a cluster loads this, so it does not import `ssl`.
"""

import os
from typing import NamedTuple
from urllib.parse import urlsplit

from roost.local_cluster.stored_cluster import HEAD_HOST
from roost.net.addresses import is_loopback
from roost.state_dir.folder import REDIS_URL, TLS_CA, TLS_SETTINGS, StateDir
from roost.system.errors import TlsError


class Encryption(NamedTuple):
    """Which parts of a cluster use TLS. `redis` is about a Redis that Roost starts."""

    services: bool
    redis: bool


def choose(state_dir: StateDir, asked: bool | None, host: str, resuming: bool) -> Encryption:
    """Return the encryption of a cluster that is to listen on `host`.

    Unless asked, a cluster that listened beyond loopback before keeps what it had, since nodes that
    have outlived its head know no other way to reach it.
    """
    given = [each.variable for each in TLS_SETTINGS if os.environ.get(each.variable, "").strip()]
    if asked is False:
        if given:
            raise TlsError(f"TLS is turned off, but {given[0]} is set: unset it, or leave TLS on")
        return Encryption(False, False)
    had_tls, is_open = state_dir.stored(TLS_CA) is not None, not is_loopback(host)
    if asked is None and resuming:
        redis = urlsplit(state_dir.stored(REDIS_URL) or "")
        # Earlier releases stored no host, but nodes on other machines had to reach their Redis.
        if not is_loopback(state_dir.stored(HEAD_HOST) or redis.hostname or "localhost"):
            services = had_tls or bool(given)
            return Encryption(services, services and is_open and redis.scheme == "rediss")
    return Encryption(bool(asked or is_open or had_tls or given), is_open)


def shortfall(state_dir: StateDir, host: str) -> str:
    """Return what a started cluster sends over the network unencrypted, or "" if nothing."""
    if is_loopback(host):
        return ""
    if state_dir.stored(TLS_CA) is None:
        return "its token and all of its traffic"
    redis = urlsplit(state_dir.stored(REDIS_URL) or "")
    is_safe = redis.scheme.startswith("rediss") or is_loopback(redis.hostname or "localhost")
    return "" if is_safe else "Redis' password and data"
