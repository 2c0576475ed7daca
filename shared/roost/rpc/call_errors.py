"""Turns a failed gRPC call into a `ClusterError` that tells the user what to do."""

import grpc

from roost.rpc.channels import learned, tls_settings
from roost.rpc.message_limits import MESSAGE_LIMIT_TEXT
from roost.rpc.tls import mismatch
from roost.state_dir.folder import TOKEN, StateDir
from roost.system.errors import ClusterError, TlsError, Unavailable

# The trailing metadata of an UNAVAILABLE status from a service that runs, and has no GCS leader to
# ask. gRPC gives the same status when nothing listens, which is less worth waiting for.
_NO_LEADER_KEY = "roost-no-leader"
NO_LEADER_METADATA = ((_NO_LEADER_KEY, "true"),)


def lacks_leader(error: grpc.RpcError) -> bool:
    """True if the call reached the cluster, and failed for want of a GCS leader."""
    return any(entry.key == _NO_LEADER_KEY for entry in error.trailing_metadata() or ())


def tls_mismatch(
    error: grpc.RpcError, address: str, state_dir: StateDir | None = None
) -> TlsError | None:
    """Return an error that says so if TLS is why the call could not connect, or else None.

    Finding out blocks for one handshake.
    """
    details = error.details() or ""
    if "failed to connect" not in details or "Connection refused" in details:
        return None
    if learned.for_service or address in learned.addresses:
        return None
    return mismatch(address, tls_settings(state_dir))


def timeout_error(address: str) -> Unavailable:
    return Unavailable(f"the cluster at {address} did not answer in time")


def refused_token(address: str) -> ClusterError:
    return ClusterError(
        f"the cluster at {address} refused the token: set {TOKEN.variable} to the content of "
        f"the `{TOKEN.file}` file in its state directory"
    )


def to_cluster_error(
    error: grpc.RpcError, address: str, state_dir: StateDir | None = None
) -> ClusterError:
    """Return the error to show to a user for a failed call. It may block for a handshake.

    gRPC uses one status code for several failures, which only its own text tells apart.
    """
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return refused_token(address)
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return timeout_error(address)
    if code == grpc.StatusCode.UNAVAILABLE:
        if "failed to connect" in details:
            silent = Unavailable(f"no cluster answers at {address}")
            return tls_mismatch(error, address, state_dir) or silent
        return Unavailable(f"the cluster at {address} is not available: {details}")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return ClusterError(f"{MESSAGE_LIMIT_TEXT}: {details}")
    return ClusterError(details or code.name)
