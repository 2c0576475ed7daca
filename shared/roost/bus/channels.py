"""What every gRPC client needs: channel options, the token's header, and errors in plain words."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from roost.bus.errors import ClusterError, Unavailable
from roost.bus.home import TOKEN

MAX_MESSAGE_BYTES = 64 * 2**20
BATCH_BYTES = 2**20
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

M = TypeVar("M", bound=Message)


def in_batches(messages: Iterable[M]) -> Iterator[list[M]]:
    batch, size = [], 0
    for message in messages:
        batch.append(message)
        if (size := size + message.ByteSize()) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def token_metadata(token: str) -> tuple[tuple[str, str]]:
    if not (token.isascii() and token.isprintable()):
        raise ClusterError(f"{TOKEN.variable} must be printable ASCII")
    return (("authorization", f"Bearer {token}"),)


def in_plain_words(error: grpc.RpcError, address: str) -> ClusterError:
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return ClusterError(
            f"the cluster at {address} refused the token: set {TOKEN.variable} to the content of "
            f"the `{TOKEN.file}` file in its home"
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"the cluster at {address} did not answer in time")
    if code == grpc.StatusCode.UNAVAILABLE:
        if "failed to connect" in details:
            return Unavailable(f"no cluster answers at {address}")
        return Unavailable(f"the cluster at {address} is not available: {details}")
    return ClusterError(details or code.name)
