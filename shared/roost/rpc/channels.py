"""Opens gRPC channels with Roost's options and TLS settings, and builds the token's header."""

import functools
from collections.abc import Callable
from typing import Any

import grpc

from roost.rpc.message_limits import (
    MAX_MESSAGE_BYTES,
)
from roost.rpc.tls import Tls
from roost.state_dir.folder import TOKEN, StateDir
from roost.system.errors import ClusterError

WRONG_TOKEN = "the token is missing or wrong"

COMMON_OPTIONS: list[tuple[str, Any]] = [
    # A peer that vanishes without closing, like a laptop, is noticed within half a minute.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    *COMMON_OPTIONS,
    # A proxy named in the environment is for the internet, and must not see the token.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the back-off of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]

_Security = tuple[grpc.ChannelCredentials | None, list[tuple[str, Any]]]


def open_channel(address: str, state_dir: StateDir | None = None) -> grpc.Channel:
    """Open a blocking channel, with TLS if that is configured.

    Given a state directory, it uses that directory's TLS settings and ignores the environment's.
    """
    return channel_opener(address, state_dir)()


def channel_opener(address: str, state_dir: StateDir | None = None) -> Callable[[], grpc.Channel]:
    """Return a function that opens channels as `open_channel` would at this moment.

    A program that later changes its environment must not reconnect without TLS.
    """
    credentials, options = _security(tls_settings(state_dir))
    if credentials:
        return functools.partial(grpc.secure_channel, address, credentials, options)
    return functools.partial(grpc.insecure_channel, address, options)


def open_aio_channel(address: str) -> grpc.aio.Channel:
    """Open an asyncio channel, for a service.

    The TLS files are read once for the process, which must go on working if they are removed.
    """
    credentials, options = _service_security()
    if credentials:
        return grpc.aio.secure_channel(address, credentials, options)
    return grpc.aio.insecure_channel(address, options)


def tls_settings(state_dir: StateDir | None) -> Tls | None:
    """Return a state directory's TLS settings or, given none, this process's."""
    return Tls.of_state_dir(state_dir) if state_dir else Tls.current()


def _security(tls: Tls | None) -> _Security:
    """Return a channel's credentials, which are None without TLS, and its options."""
    if tls is None:
        return None, CHANNEL_OPTIONS
    name = tls.server_name()
    named = [("grpc.ssl_target_name_override", name)] if name else []
    return grpc.ssl_channel_credentials(tls.roots()), [*CHANNEL_OPTIONS, *named]


@functools.cache
def _service_security() -> _Security:
    return _security(Tls.current())


def token_metadata(token: str) -> tuple[tuple[str, str]]:
    """Return the header that carries the cluster's token on a call."""
    if not (token.isascii() and token.isprintable()):
        raise ClusterError(f"{TOKEN.variable} must be printable ASCII")
    return (("authorization", f"Bearer {token}"),)
