"""init and shutdown: how a script finds its cluster, and becomes a job there."""

import atexit
import contextlib
import inspect
import json
import os
import re
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from roost.bus.errors import ClusterError, Unavailable
from roost.bus.home import ADDRESS, TOKEN, Home
from roost.bus.ids import new_id
from roost.core.labels import checked_labels
from roost.core.quantities import CPU, GPU, checked_offer, to_amounts, to_numbers
from roost.exceptions import RaySystemError
from roost.internal.calls_pb2 import Call, EndJob
from roost.sdk import options
from roost.sdk import protocol as p
from roost.sdk.runtime import process
from roost.sdk.session import Session, incoming
from roost.sdk.transport import SocketTransport, Transport
from roost.sdk.wire import VERSIONS, pack, printable

if TYPE_CHECKING:
    from roost.sdk.throwaway import ThrowawayCluster

_ATTACH_PATIENCE_S = 30.0
_END_JOB_PATIENCE_S = 2.0
# Ray's init has these, and Roost's does not.
_UNSUPPORTED = frozenset(
    {
        "configure_logging",
        "dashboard_host",
        "dashboard_port",
        "job_config",
        "local_mode",
        "logging_config",
        "logging_format",
        "logging_level",
        "object_store_memory",
        "_memory",
        "_node_ip_address",
        "_system_config",
        "_temp_dir",
    }
)


@dataclass
class _Driver:
    pid: int = 0
    cluster: "ThrowawayCluster | None" = None


_driver = _Driver()
_connecting = threading.RLock()


@dataclass(frozen=True)
class Context:
    """What `init` returns. As a context manager, it calls `shutdown` at the end."""

    address_info: dict[str, str]
    dashboard_url: str | None = None

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        shutdown()


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    resources: dict[str, float] | None = None,
    labels: dict[str, str] | None = None,
    namespace: str | None = None,
    runtime_env: dict[str, Any] | None = None,
    log_to_driver: bool = True,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    fail_impossible: bool = False,
    **others: Any,
) -> Context:
    """Join the cluster at `address`, at ROOST_ADDRESS or in ROOST_HOME, or else start one.

    The address "auto" never starts one, and "local" always does. `num_cpus`, `num_gpus`,
    `resources` and `labels` describe the node of a cluster that is started. With
    `fail_impossible`, work that the cluster can never run raises ImpossibleError.
    """
    for name in others:
        options.refuse_option(
            name, inspect.getfullargspec(init).kwonlyargs, _UNSUPPORTED, TypeError
        )
    options.merged({}, {"namespace": namespace, "runtime_env": runtime_env}, options.ACTOR)
    head = _raylet_arguments(num_cpus, num_gpus, resources, labels)
    if include_dashboard:
        warnings.warn("include_dashboard has no effect: Roost has no dashboard", stacklevel=2)
    with _connecting:
        if process.session is None:
            job = _job_options(bool(log_to_driver), bool(fail_impossible))
            name = printable(os.path.basename(sys.argv[0] if sys.argv else "")) or "python"
            hello = p.Attach("", VERSIONS, name, namespace or new_id(), job)
            try:
                process.session = _find_or_start(address, head, hello)
            except ClusterError as error:
                raise ConnectionError(str(error)) from None
            process.environment = options.environment_of(runtime_env)
            _driver.pid = os.getpid()
        elif not ignore_reinit_error:
            raise RuntimeError(
                "init() was called twice: call shutdown() first, or pass ignore_reinit_error=True"
            )
        home = process.session.home
    return Context({"address": p.address_of(home), "node_id": p.id_of(home)})


@atexit.register
def shutdown() -> None:
    """End this job, and the cluster too if `init` started it. `init` may then be called again."""
    if _driver.pid != os.getpid():
        return
    with _connecting:
        session, process.session, process.environment = process.session, None, None
        cluster, _driver.cluster = _driver.cluster, None
        try:
            if session:
                # Output that is on its way arrives before the answer does.
                with contextlib.suppress(RaySystemError, ValueError):
                    session.call(Call(end_job=EndJob(id=session.job.id)), _END_JOB_PATIENCE_S)
        finally:
            if session:
                session.close("shutdown() has ended this job")
            if cluster:
                cluster.stop()


def is_initialized() -> bool:
    return process.session is not None


def _raylet_arguments(cpus: object, gpus: object, resources: Any, labels: Any) -> list[str]:
    given = {"num_cpus": cpus, "num_gpus": gpus, "resources": resources}
    options.merged({}, given, options.TASK)
    offer = {name: n for name, n in ((CPU, cpus), (GPU, gpus)) if n is not None} | (resources or {})
    # A zero is an override too.
    numbers = dict.fromkeys(offer, 0.0) | to_numbers(checked_offer(to_amounts(offer)).items())
    arguments = ["--resources", json.dumps(numbers)] if numbers else []
    return arguments + (["--labels", json.dumps(checked_labels(labels))] if labels else [])


def _job_options(log_to_driver: bool, fail_impossible: bool) -> p.JobOptions:
    cwd, folders = "", []
    with contextlib.suppress(FileNotFoundError):
        cwd = printable(os.getcwd())
        folders = [printable(os.path.abspath(folder)) for folder in sys.path]
    return p.JobOptions(
        socket.gethostname(), tuple(folders), cwd, process.as_ray, log_to_driver, fail_impossible
    )


def _find_or_start(address: str | None, head: list[str], hello: p.Attach) -> Session:
    home = Home.current()
    named = _named_address(address)
    found = named if named not in ("", "auto") else home.stored(ADDRESS)
    if named == "local" or not (found or named):
        return _start(head, hello)
    if not found:
        raise Unavailable(
            f"no cluster was found: {ADDRESS.variable} is not set, and none runs in {home.path}"
        )
    try:
        session = _attach(found, home.require(TOKEN), hello)
    except Unavailable:
        if named:
            raise
        # The address was left in the home by a cluster that has since died.
        return _start(head, hello)
    if head:
        session.close("init() failed")
        raise ValueError(
            f"num_cpus, num_gpus, resources and labels are for a new cluster, but one runs at "
            f"{found}: leave them out, or pass address='local'"
        )
    return session


def _named_address(address: str | None) -> str:
    """HOST:PORT, "auto", "local", or empty."""
    if not isinstance(address, str | None):
        raise TypeError(f"address must be a str such as 'HOST:PORT', not {address!r}")
    if address in (None, "", "auto"):
        address = os.environ.get(ADDRESS.variable, "").strip() or address
    if address and not re.fullmatch(r"auto|local|[^/\s]+:\d+", address):
        raise ValueError(f"the address {address!r} is not HOST:PORT, 'auto' or 'local'")
    return address or ""


def _start(head: list[str], hello: p.Attach) -> Session:
    from roost.sdk.throwaway import ThrowawayCluster

    cluster = ThrowawayCluster(head)
    try:
        session = _attach(cluster.address, cluster.token, hello)
    except BaseException:
        cluster.stop()
        raise
    _driver.cluster = cluster
    return session


def _attach(address: str, token: str, hello: p.Attach) -> Session:
    """By the raylet's unix socket if it is on this machine, and otherwise by gRPC."""
    hello.token = token
    for transport in _transports(address, token):
        messages = incoming(transport)
        deadline = threading.Timer(_ATTACH_PATIENCE_S, transport.close)
        try:
            deadline.start()
            transport.send(pack([hello]))
            first = next(messages, None)
        except BaseException:
            transport.close()
            raise
        finally:
            deadline.cancel()
        if isinstance(first, p.Welcome):
            session = Session(transport, first)
            session.start(messages, _show)
            return session
        transport.close()
        if not isinstance(first, p.Goodbye):
            break
        # The socket may be another cluster's, in another network namespace: gRPC will tell.
        if not first.wrong_token:
            raise ClusterError(first.detail)
    raise ClusterError(f"the cluster at {address} did not start a job: is its GCS running?")


def _transports(address: str, token: str) -> Iterator[Transport]:
    if transport := SocketTransport.find(address):
        yield transport
    from roost.sdk.grpc_transport import GrpcTransport

    yield GrpcTransport(address, token)


def _show(message: p.Message) -> None:
    if isinstance(message, p.Output):
        stream = sys.stderr if message.stderr else sys.stdout
        prefix = f"({message.source})"
        with contextlib.suppress(AttributeError, ValueError):
            if stream.isatty() and not os.environ.get("NO_COLOR"):
                prefix = f"\x1b[36m{prefix}\x1b[0m"
        _write(stream, "".join(f"{prefix} {line}\n" for line in message.text.split("\n")))
    elif isinstance(message, p.Tell):
        _write(sys.stderr, f"roost: {message.subject} is waiting. {message.reason}\n")


def _write(stream: Any, text: str) -> None:
    """A closed or missing stream must not stop the thread that reads results."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
