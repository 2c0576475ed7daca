"""Opens gRPC channels with Roost's options and TLS settings, and builds the token's header."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

import grpc

from roost.rpc.message_limits import (
    MAX_MESSAGE_BYTES,
)
from roost.rpc.tls import Tls
from roost.state_dir.folder import TLS_CERT, TOKEN, StateDir
from roost.state_dir.tls_switch import USE_TLS_VARIABLE, asked_for
from roost.system.errors import ClusterError, TlsError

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


@dataclass(frozen=True)
class Credentials:
    """A process's TLS settings, with the files read. Empty `roots` mean no TLS."""

    roots: bytes = field(default=b"", repr=False)
    # The name that servers must have. If empty, that is the host which is dialled.
    name: str = ""
    # What a server presents.
    key_and_cert: tuple[bytes, bytes] | None = field(default=None, repr=False)

    @classmethod
    def to_call_with(cls, tls: Tls | None) -> Self:
        return cls(tls.roots(), tls.server_name()) if tls else cls()

    @property
    def options(self) -> list[tuple[str, Any]]:
        named = [("grpc.ssl_target_name_override", self.name)] if self.name else []
        return [*CHANNEL_OPTIONS, *named]

    def open(self, address: str) -> grpc.Channel:
        if not self.roots:
            return grpc.insecure_channel(address, self.options)
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(self.roots), self.options)


@dataclass
class LearnedTrust:
    """What `introduction` has found out, for a process with no TLS settings of its own."""

    # The servers that were asked. A failure to reach one is no fault of the settings.
    addresses: set[str] = field(default_factory=set)
    # What a service that joined by an address uses in place of its settings.
    for_service: Credentials | None = None


learned = LearnedTrust()


def open_channel(address: str, state_dir: StateDir | None = None) -> grpc.Channel:
    """Open a blocking channel, with TLS if that is configured.

    Given a state directory, it uses that directory's TLS settings and ignores the environment's.
    """
    return Credentials.to_call_with(tls_settings(state_dir)).open(address)


def open_aio_channel(address: str) -> grpc.aio.Channel:
    """Open an asyncio channel, for a service.

    The TLS files are read once for the process, which must go on working if they are removed.
    """
    own = learned.for_service or _configured_credentials()
    if not own.roots:
        return grpc.aio.insecure_channel(address, own.options)
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(own.roots), own.options)


def server_credentials() -> Credentials:
    """Return what this process serves with. Raises if its certificate is unusable."""
    if learned.for_service:
        return learned.for_service
    if (tls := Tls.current()) is None:
        if asked_for():
            fix = f"set {TLS_CERT.variable} and the other ROOST_TLS variables"
            raise TlsError(f"{USE_TLS_VARIABLE} is 1, but this service has no certificate: {fix}")
        return Credentials()
    name = tls.checked_name()
    return Credentials(tls.roots(), name, tls.key_and_cert())


def tls_settings(state_dir: StateDir | None) -> Tls | None:
    """Return a state directory's TLS settings or, given none, this process's."""
    return Tls.of_state_dir(state_dir) if state_dir else Tls.current()


@functools.cache
def _configured_credentials() -> Credentials:
    return Credentials.to_call_with(Tls.current())


def token_metadata(token: str) -> tuple[tuple[str, str]]:
    """Return the header that carries the cluster's token on a call."""
    if not (token.isascii() and token.isprintable()):
        raise ClusterError(f"{TOKEN.variable} must be printable ASCII")
    return (("authorization", f"Bearer {token}"),)
