"""Makes gRPC calls to Ray's GCS and raylets, and words their failures for the user.

Every call only reads, and each has a deadline.
"""

import re
from typing import Generic, NamedTuple, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from roost.internal.ray import wire_pb2 as ray
from roost.ray_cluster.access import (
    LOCAL_PORT,
    TOKEN_SOURCES,
    WHICH_ADDRESS,
    Token,
    checked_address,
    find_token,
    tls_credentials,
)
from roost.rpc.channels import WRONG_TOKEN
from roost.system.errors import ClusterError

GCS_TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 128 * 2**20
TESTED_VERSION = (2, 60)
# Ray's messages are private, so releases far from the tested one may mean something else by them.
NEAR_MINORS = range(TESTED_VERSION[1] - 5, TESTED_VERSION[1] + 6)

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    # A proxy named in the environment is for the internet, and must not see the token.
    ("grpc.enable_http_proxy", 0),
]

M = TypeVar("M", bound=Message)


class RayMethod(NamedTuple, Generic[M]):
    """One of Ray's gRPC methods, and the type of its reply."""

    path: str
    reply: type[M]


VERSION = RayMethod("/ray.rpc.NodeInfoGcsService/CheckAlive", ray.Version)
STATUS = RayMethod("/ray.rpc.autoscaler.AutoscalerStateService/GetClusterStatus", ray.Status)
RAYLETS = RayMethod("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo", ray.Raylets)
GROUPS = RayMethod("/ray.rpc.PlacementGroupInfoGcsService/GetAllPlacementGroup", ray.Groups)
ACTORS = RayMethod("/ray.rpc.ActorInfoGcsService/GetAllActorInfo", ray.Actors)
TASKS = RayMethod("/ray.rpc.TaskInfoGcsService/GetTaskEvents", ray.Tasks)
WORKERS = RayMethod("/ray.rpc.NodeManagerService/GetNodeStats", ray.Workers)


class CallFailed(ClusterError):
    """A call to Ray failed. The details never hold the token."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code, self.details = code, details


class RayConnection:
    """The way to one Ray cluster. Call `greet` first. Each call opens a channel of its own."""

    def __init__(self, address: str) -> None:
        self.address = checked_address(address)
        self._credentials = tls_credentials()
        self._token: Token | None = None

    def greet(self) -> str:
        """Return Ray's version, and raise if it is one that Roost cannot read.

        The token is sent only once the other end has asked for one.
        """
        try:
            try:
                version = self.call(VERSION).version
            except CallFailed as failure:
                if failure.code is not grpc.StatusCode.UNAUTHENTICATED or _is_roost(failure):
                    raise
                self._token = find_token()
                version = self.call(VERSION).version
        except CallFailed as failure:
            raise self.explained(failure) from None
        _check_version(version, self.address)
        return version

    def call(
        self,
        method: RayMethod[M],
        request: Message | None = None,
        address: str = "",
        timeout_s: float = GCS_TIMEOUT_S,
    ) -> M:
        """Call the GCS, or the raylet at `address`, and return the reply or raise `CallFailed`."""
        headers = [("authorization", f"Bearer {self._token.secret}")] if self._token else []
        body = (ray.Nothing() if request is None else request).SerializeToString()
        try:
            with self._channel(address or self.address) as channel:
                call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method.path)
                reply = method.reply.FromString(call(body, timeout_s, tuple(headers)))
        except grpc.RpcError as error:
            raise CallFailed(error.code(), self._without_token(error.details() or "")) from None
        except DecodeError:
            raise CallFailed(grpc.StatusCode.DATA_LOSS, "its reply is not Ray's") from None
        if isinstance(outcome := getattr(reply, "outcome", None), ray.Outcome) and outcome.code:
            raise CallFailed(grpc.StatusCode.UNKNOWN, self._without_token(outcome.message))
        return reply

    def explained(self, failure: CallFailed) -> ClusterError:
        """Return the error for a failed call of the GCS that the command cannot do without."""
        at, codes = self.address, grpc.StatusCode
        if _is_roost(failure):
            message = f"{at} is a Roost cluster: set ROOST_ADDRESS to it, and leave --ray out"
        elif failure.code in (codes.UNAUTHENTICATED, codes.PERMISSION_DENIED):
            message = f"Ray at {at} needs its token: {TOKEN_SOURCES}"
            if self._token:
                message = f"Ray at {at} refused {self._token!r}"
        elif failure.code in (codes.UNIMPLEMENTED, codes.DATA_LOSS):
            known = _known_versions()
            message = f"{at} is not the GCS of a Ray that Roost knows ({known}); {WHICH_ADDRESS}"
        elif failure.code in (codes.UNAVAILABLE, codes.DEADLINE_EXCEEDED):
            message = f"no Ray GCS answers at {at}: {self._obstacle(failure)}; {WHICH_ADDRESS}"
            if "refused" in failure.details.lower():
                message += f". {LOCAL_PORT}"
        else:
            message = f"Ray at {at} could not be read: {failure.details}"
        return ClusterError(message)

    def _obstacle(self, failure: CallFailed) -> str:
        """Guess from gRPC's details why nothing answers."""
        details = failure.details.lower()
        if failure.code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"no reply came in {GCS_TIMEOUT_S:g} s"
        if "refused" in details:
            return "nothing listens there"
        if "resolv" in details or "dns" in details:
            return "that host's name is not known"
        if "unreachable" in details or "no route" in details:
            return "there is no route to it"
        if "http1" in details or "parsing http/2" in details:
            return "that port speaks HTTP, as the dashboard's does"
        if self._credentials:
            return f"check RAY_USE_TLS and the RAY_TLS_ files ({failure.details})"
        return "it hung up, as the dashboard's port does, or a GCS that needs RAY_USE_TLS=1"

    def _channel(self, address: str) -> grpc.Channel:
        # Without the scheme, a host called "unix" would name a socket file.
        target = f"dns:///{address}"
        if self._credentials:
            return grpc.secure_channel(target, self._credentials, _OPTIONS)
        return grpc.insecure_channel(target, _OPTIONS)

    def _without_token(self, details: str) -> str:
        return details.replace(self._token.secret, "***") if self._token else details


def version_warnings(version: str) -> list[str]:
    """Return a warning if this version is read, but was not tested."""
    if _release(version) == TESTED_VERSION:
        return []
    major, minor = TESTED_VERSION
    return [f"this is Ray {version}, and Roost was tested with Ray {major}.{minor}"]


def _release(version: str) -> tuple[int, int] | None:
    """Return the major and minor numbers of a version."""
    match = re.match(r"([0-9]{1,4})\.([0-9]{1,4})\b", version)
    return (int(match[1]), int(match[2])) if match else None


def _check_version(version: str, address: str) -> None:
    release = _release(version)
    if release is None or release[0] != TESTED_VERSION[0] or release[1] not in NEAR_MINORS:
        runs = f"Ray {version[:40]}" if version else "a Ray that does not give its version"
        raise ClusterError(f"{address} runs {runs}, which Roost does not know: {_known_versions()}")


def _known_versions() -> str:
    major, minor = TESTED_VERSION
    near = f"{major}.{NEAR_MINORS[0]} to {major}.{NEAR_MINORS[-1]}"
    return f"it was tested with Ray {major}.{minor}, and reads {near}"


def _is_roost(failure: CallFailed) -> bool:
    """True if the refusal is that of a Roost cluster, which was mistaken for Ray."""
    return WRONG_TOKEN in failure.details
