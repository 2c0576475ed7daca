"""`init` and `shutdown`, which begin and end a driver's job.

They set this process's session, and own the cluster that `init` starts if it finds none.
"""

import atexit
import contextlib
import inspect
import os
import socket
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from roost import protocol as p
from roost._pickled import pickled_as, public
from roost.core.model.quantities import to_cap
from roost.core.model.spec import QueueSpec
from roost.exceptions import DriverConnectionError, RaySystemError
from roost.internal.calls_pb2 import Call, EndJob
from roost.internal.causes_pb2 import Cause
from roost.local_cluster.supervisor_process import SupervisorOptions
from roost.protocol.job_variables import (
    JOB_ID_VARIABLE,
    JOB_PREEMPTIBLE_VARIABLE,
    JOB_PRIORITY_VARIABLE,
    JOB_TRY_VARIABLE,
)
from roost.protocol.wire import VERSIONS, printable
from roost.sdk.api import node_pins, options
from roost.sdk.api.plain_errors import plain_errors
from roost.sdk.client import auto_init
from roost.sdk.client.printing import say
from roost.sdk.client.ray_logger import configure_logger
from roost.sdk.client.runtime import process
from roost.sdk.client.session import Session
from roost.sdk.driver.attach import attach, named_address
from roost.sdk.driver.dashboard_options import DashboardOptions, link_of, state_dir_of
from roost.sdk.driver.discovery import join
from roost.sdk.driver.head_options import HeadOptions
from roost.sdk.driver.job_config import JobConfig, checked_job_config, search_path_of
from roost.sdk.driver.outcome import END_JOB_TIMEOUT_S, JobContact, failure_of, uncaught_error
from roost.sdk.driver.own_output import OutputCopier
from roost.sdk.driver.throwaway_cluster import ThrowawayCluster, inherited_state_dir
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.sdk.runtime_env import environments, script_modules
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from roost.system.ids import new_id

# Ray's init has these, and Roost's takes only None or False for them.
_UNSUPPORTED = frozenset(
    {
        "cgroup_path",
        "enable_resource_isolation",
        "local_mode",
        "logging_config",
        "proxy_server_url",
        "system_reserved_cpu",
        "system_reserved_memory",
        "_driver_object_store_memory",
        "_metrics_export_port",
        "_node_name",
        "_plasma_directory",
        "_system_config",
        "_tracing_startup_hook",
    }
)
# With any value, these ask for nothing that Roost does not do. Modin always gives a password.
_WITHOUT_EFFECT = frozenset(
    {"_enable_object_reconstruction", "_redis_password", "_redis_username", "_skip_env_hook"}
)


@dataclass
class _Driver:
    """What `init` has done in this process, for `shutdown` to undo."""

    # Whether `init` made this process's session. A worker has one too.
    has_job: bool = False
    cluster: ThrowawayCluster | None = None
    copier: OutputCopier | None = None
    connecting: threading.RLock = field(default_factory=threading.RLock)
    # The job on a cluster that outlasts this process. It stays after a `shutdown` during an
    # exception, which may yet end the program.
    contact: JobContact | None = None

    def forget(self) -> None:
        """Reset a forked child's copy.

        The job, the cluster and perhaps the lock are its parent's.
        """
        self.has_job, self.cluster, self.connecting = False, None, threading.RLock()
        if self.copier:
            self.copier.detach()
            self.copier = None
        self.contact = None


_driver = _Driver()
os.register_at_fork(after_in_child=_driver.forget)


class _SignInLink(str):
    """A sign-in link whose repr leaves the key out, as a notebook saves the reprs that it shows."""

    def __repr__(self) -> str:
        return repr(self.partition("?")[0])


@pickled_as("DriverContext")
@dataclass(frozen=True)
class DriverContext:
    """What `init` returns. As a context manager, it calls `shutdown` at the end."""

    address_info: dict[str, Any]
    dashboard_url: str | None = None

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def disconnect(self) -> None:
        """End the job, as `shutdown` does."""
        shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        shutdown()


@public("roost")
@plain_errors()
def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    resources: dict[str, float] | None = None,
    labels: dict[str, str] | None = None,
    object_store_memory: int | None = None,
    object_spilling_directory: str | None = None,
    namespace: str | None = None,
    runtime_env: dict[str, Any] | None = None,
    job_config: JobConfig | None = None,
    log_to_driver: bool | None = None,
    ignore_reinit_error: bool = False,
    fail_impossible: bool = False,
    priority: int | None = None,
    preemptible: bool | None = None,
    max_resources: Mapping[str, float] | None = None,
    queue: str | None = None,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    configure_logging: bool = True,
    logging_level: int | str | None = None,
    logging_format: str | None = None,
    _memory: int | None = None,
    _node_ip_address: str | None = None,
    _temp_dir: str | None = None,
    **others: Any,
) -> DriverContext:
    """Connect to a cluster as a new job, starting a local cluster if none is found.

    It joins the cluster at `address`, at ROOST_ADDRESS or in ROOST_HOME. The address "auto" never
    starts one, and "local" always does. A cluster in ROOST_HOME whose head does not answer is
    waited for, and then raises ConnectionError. A program that does not call `init` connects at its
    first use of the API.

    - The arguments from `num_cpus` to `object_spilling_directory` describe the node of a cluster
      that is started. They raise ValueError if one runs already.
    - `namespace` is where the job names its actors and groups, and `runtime_env` is inherited by
      all its work. `log_to_driver=False` keeps workers' output from being printed here.
    - `job_config` has further settings, and defaults for `namespace` and `runtime_env`.
    - With `fail_impossible`, work that the cluster can never run raises ImpossibleError.
    - `priority` is the default for the job's work, and `max_resources` the most that it may use at
      once. `queue` names one of the cluster's queues, which all the job's work is then in.
    - `preemptible` is the default for the job's work: Roost may stop it, and start it again later.
    - `include_dashboard` starts a dashboard with the cluster, and prints its link.
    - The logging arguments set up this process's logger named "ray".

    A second call raises RuntimeError, unless `ignore_reinit_error` is set.
    """
    _check_other_arguments(others)
    config = checked_job_config(job_config)
    namespace = config.ray_namespace if namespace is None else namespace
    if config.runtime_env and not runtime_env:
        runtime_env = config.runtime_env
    given = {"namespace": namespace, "runtime_env": runtime_env, "priority": priority}
    options.merged({}, given | {"preemptible": preemptible}, options.ACTOR)
    head = HeadOptions(
        num_cpus,
        num_gpus,
        resources,
        labels,
        object_store_memory,
        object_spilling_directory,
        _memory,
        _node_ip_address,
        _temp_dir,
    )
    dashboard = DashboardOptions(include_dashboard, dashboard_host, dashboard_port)
    job = _job_options(log_to_driver in (None, True), bool(fail_impossible), priority, config)
    is_submitted_so = os.environ.get(JOB_PREEMPTIBLE_VARIABLE) == "1"
    job.preemptible = is_submitted_so if preemptible is None else preemptible
    hello = _hello(namespace, job, max_resources)
    hello.metadata, hello.queue = dict(config.metadata), _checked_queue(queue)
    if configure_logging:
        configure_logger(logging_level, logging_format)
    with _driver.connecting:
        process.leave_parent()
        if process.session is None:
            try:
                process.session = _find_or_start(address, head, dashboard, hello)
            except ClusterError as error:
                raise ConnectionError(str(error)) from None
            _driver.has_job = True
            _end_with_child_process()
            _set_environment(runtime_env)
            dashboard.announce(_local_state_dir(process.session.home))
            # A submitted job's raylet reads all that its command writes.
            if not hello.parent_id:
                _driver.copier = OutputCopier(process.session)
            for hook in auto_init.after_init:
                hook()
        elif not ignore_reinit_error:
            raise RuntimeError(
                "init() was called twice: call shutdown() first, or pass ignore_reinit_error=True"
            )
        return context_of(process.session.home)


@public("roost")
def shutdown(*, wait_for_processes: bool = False) -> None:
    """End this job, and the cluster too if `init` started it. `init` may then be called again.

    It waits for that cluster's processes to end, whatever `wait_for_processes` is. If the link to a
    remote cluster is lost, it waits for that only if some calls have yet to get through.
    """
    error = sys.exception()
    is_interrupted = isinstance(error, KeyboardInterrupt)
    if error is None or is_interrupted:
        _driver.contact = None
    _shutdown(is_interrupted, None)


def _end_with_child_process() -> None:
    """Have the job end with a child of `multiprocessing`, which runs no exit handlers."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _end_with(sys.exception()), exitpriority=-sys.maxsize)


def _shutdown(is_interrupted: bool, error: BaseException | None) -> None:
    """End the job and its cluster. The job has failed if `error` is on its way out."""
    process.leave_parent()
    if not _driver.has_job:
        return
    metric_buffer.flush()
    with _driver.connecting:
        session, process.session, process.environment = process.session, None, None
        cluster, _driver.cluster = _driver.cluster, None
        copier, _driver.copier = _driver.copier, None
        try:
            if copier:
                copier.finish()
            if session:
                with contextlib.suppress(RaySystemError):
                    _end_job(session, is_interrupted, failure_of(error))
        finally:
            if session:
                session.close("shutdown() has ended this job")
            if cluster:
                cluster.stop()


def _end_job(session: Session, is_interrupted: bool, failure: Cause | None) -> None:
    """Have the GCS end the job, and wait a short while for its answer."""
    if is_interrupted and session.is_quiet:
        return
    if not is_interrupted and session.ended is None:
        try:
            session.deliver_calls()
        except DriverConnectionError as error:
            # The program is past the point at which it could be given an exception.
            say(f"the last calls may not have been made: {error}")
    # Output that is on its way arrives before the answer does.
    call, answered = Call(end_job=EndJob(id=session.job.id, failure=failure)), threading.Event()
    with session.asking(p.CallGcs(call.SerializeToString()), lambda answer: answered.set()):
        answered.wait(END_JOB_TIMEOUT_S)


@atexit.register
def _shutdown_at_exit() -> None:
    # Whoever presses Ctrl-C now will not wait. The job and its cluster end with this process.
    with contextlib.suppress(KeyboardInterrupt):
        _end_with(uncaught_error())


def _end_with(error: BaseException | None) -> None:
    """End the job as this process ends, of an uncaught error or of none."""
    contact, _driver.contact = _driver.contact, None
    if contact and not is_initialized() and (failure := failure_of(error)):
        contact.report(failure)
    _shutdown(isinstance(error, KeyboardInterrupt), error)


@public("roost")
def is_initialized() -> bool:
    """True if this process is connected to a cluster, as a driver or as a worker."""
    return process.session is not None and not process.session.is_inherited


def _check_other_arguments(others: Mapping[str, Any]) -> None:
    """Raise for arguments that `init` lacks, unless they leave a feature of Ray's off."""
    for name, value in others.items():
        if name in _WITHOUT_EFFECT:
            continue
        known = inspect.getfullargspec(inspect.unwrap(init)).kwonlyargs
        options.check_unknown(name, value, known, _UNSUPPORTED, TypeError)


def _set_environment(runtime_env: dict[str, Any] | None) -> None:
    """Set the job's runtime environment, or end the job if that fails.

    This uploads files, so it can be done only once the job exists.
    """
    try:
        # The job's own goes on top of this one.
        process.environment = environments.submitted_environment()
        process.environment = environments.job_environment(runtime_env)
    except BaseException:
        shutdown()
        raise


def _local_state_dir(raylet: p.NodeRef) -> StateDir | None:
    """Return the state directory of that raylet's cluster, if this process knows of one."""
    return state_dir_of(p.address_of(raylet), inherited_state_dir(), StateDir.current())


def context_of(home: p.NodeRef) -> DriverContext:
    """Return what `init` gives its caller: the addresses, and the dashboard's link."""
    address, link = p.address_of(home), link_of(_local_state_dir(home))
    # Ray's URL has no scheme, so programs put one in front.
    url = link and _SignInLink(link.removeprefix("http://"))
    return DriverContext(
        {
            "address": address,
            "gcs_address": address,
            "node_id": p.id_of(home),
            "node_ip_address": node_pins.host_and_port(address)[0],
            "webui_url": url,
        },
        url,
    )


def _hello(namespace: str | None, job: p.JobOptions, max_resources: Any) -> p.Attach:
    """Return the first message to the raylet, which describes the new job."""
    name = printable(os.path.basename(sys.argv[0] if sys.argv else "")) or "python"
    parent_id = printable(os.environ.get(JOB_ID_VARIABLE, ""))
    cap = {} if max_resources is None else to_cap(max_resources)
    return p.Attach(
        "", VERSIONS, name, namespace or new_id(), job, cap, parent_id, _submitted_try()
    )


def _checked_queue(queue: object) -> str:
    """Return a queue's name, or "" for that of the submitted job or else the default."""
    if not isinstance(queue, str | None):
        raise TypeError(f"queue must be the name of a queue, not {queue!r}")
    return "" if queue is None else QueueSpec(queue).name


def _submitted_try() -> int:
    """Return the number of the submitted job's try that started this process, or 0."""
    text = os.environ.get(JOB_TRY_VARIABLE) or "0"
    if not text.isdecimal() or len(text) > 9:
        raise ValueError(f"{JOB_TRY_VARIABLE} must be the number of a try, not {text!r}")
    return int(text)


def _submitted_priority() -> int:
    """Return the priority that `roost submit` passed on in the environment, or 0."""
    text = os.environ.get(JOB_PRIORITY_VARIABLE) or "0"
    try:
        priority = int(text)
    except ValueError:
        raise ValueError(f"{JOB_PRIORITY_VARIABLE} must be a whole number, not {text!r}") from None
    options.TASK["priority"](JOB_PRIORITY_VARIABLE, priority)
    return priority


def _job_options(
    log_to_driver: bool, fail_impossible: bool, priority: int | None, config: JobConfig
) -> p.JobOptions:
    """Return the job's options, with this process's hostname, folder and `sys.path`."""
    cwd, folders = "", []
    with contextlib.suppress(FileNotFoundError):
        cwd = printable(os.getcwd())
        folders = [printable(os.path.abspath(folder)) for folder in sys.path]
    return p.JobOptions(
        socket.gethostname(),
        tuple(folders),
        cwd,
        process.as_ray,
        log_to_driver,
        fail_impossible,
        priority=_submitted_priority() if priority is None else int(priority),
        script_folder=script_modules.script_folder(tuple(folders), cwd) or "",
        code_search_path=search_path_of(config),
        detaches_actors=config._detaches_actors,
        ray_version=process.find_ray_version(),
    )


def _find_or_start(
    address: str | None, head: HeadOptions, dashboard: DashboardOptions, hello: p.Attach
) -> Session:
    """Attach to the cluster that `address` leads to, or else start a throwaway one."""

    def attach_to(found: str, token: str) -> Session:
        session = attach(found, token, hello, head.temp_dir)
        _driver.contact = JobContact(session.job.id, found, token)
        return session

    named, _driver.contact = named_address(address), None
    if named == "local" or (session := join(named, attach_to)) is None:
        return _start(head, dashboard, hello)
    if head.given:
        with contextlib.suppress(RaySystemError):
            _end_job(session, False, None)
        session.close("init() failed")
        raise ValueError(
            f"{', '.join(head.given)}: these are for a new cluster, but one runs at "
            f"{p.address_of(session.home)}: leave them out, or pass address='local'"
        )
    return session


def _start(head: HeadOptions, dashboard: DashboardOptions, hello: p.Attach) -> Session:
    """Start a throwaway cluster, and attach to it."""
    hello.parent_id = ""
    options = SupervisorOptions(
        dashboard_host=dashboard.host, dashboard_port=dashboard.port, head_flags=head.flags
    )
    cluster = ThrowawayCluster(options, head.temp_dir)
    try:
        session = attach(cluster.address, cluster.token, hello, head.temp_dir)
    except BaseException:
        cluster.stop()
        raise
    _driver.cluster = cluster
    return session
