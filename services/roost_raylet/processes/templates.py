"""Keeps this node's templates: fork servers that have imported Tune, Train or Data for a job.

That import takes a second of CPU, and Tune starts a new actor for each trial. A template enters the
job's environment and imports the library once. Its workers then start as fast as any other, and
share that memory. The worker pool asks here where to fork such an actor's worker.
"""

import asyncio
import signal

import structlog
from msgspec import msgpack

from roost_raylet.processes.fork_protocol import TemplateSpec
from roost_raylet.processes.forks import Child, ChildProcess, ForkClient, ServerLink

# Each takes about 100 MB. A worker that would need one more is forked in the ordinary way.
MAX_TEMPLATES = 8
_IDLE_TIMEOUT_S = 60.0

log = structlog.get_logger()


class Template(ServerLink):
    """One template, which is a child of the node's fork server. Its workers die with it."""

    def __init__(self, forks: ForkClient, spec: TemplateSpec) -> None:
        super().__init__()
        self.job_id = spec.job_id
        self._forks = forks
        self._process, requests = forks.fork_template(spec)
        self._process.on_exit = self._on_process_exit
        self._connect(requests)
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_retired = False
        # The numbers of the children that were killed during the import.
        self._unwanted: set[int] = set()

    @property
    def can_fork(self) -> bool:
        return self._socket is not None and not self._is_retired

    @property
    def is_idle(self) -> bool:
        return not self._children

    def fork(self) -> ChildProcess:
        child = super().fork()
        self._cancel_idle_timer()
        return child

    def signal(self, child: Child, signal_number: int = signal.SIGKILL) -> None:
        """Signal a worker, or end the template if nobody waits for its import any more.

        It reads no request until then, and an import can hang.
        """
        super().signal(child, signal_number)
        if not self._has_replied:
            self._unwanted.add(child.number)
            if self._unwanted.issuperset(self._children):
                self._end()

    def retire(self) -> None:
        """Fork no more workers, and end when the last of them has."""
        self._is_retired = True
        if self.is_idle:
            self._end()

    def _end(self) -> None:
        self._is_retired = True
        self._forks.signal(self._process)

    def _exited(self, number: int, exit_code: int) -> None:
        super()._exited(number, exit_code)
        if self.is_idle and self._socket:
            self._cancel_idle_timer()
            wait_s = 0 if self._is_retired else _IDLE_TIMEOUT_S
            self._idle_timer = self._loop.call_later(wait_s, self._end)

    def _server_died(self) -> None:
        """Leave its workers to `_on_process_exit`, which comes once they are gone too."""
        self._disconnect()
        self._forks.signal(self._process)

    def _on_process_exit(self, exit_code: int) -> None:
        if not self._is_retired:
            log.warning("a template has ended, and its workers with it", exit_code=exit_code)
        self._disconnect()
        self._cancel_idle_timer()
        # A worker that was never forked would have met the same end in its own import.
        self._report_children_killed(unforked_code=exit_code)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()


class Templates:
    """The templates of this node, one for each spec in use."""

    def __init__(self, forks: ForkClient) -> None:
        self._forks = forks
        # By encoded spec. The one that was used last comes last.
        self._by_spec: dict[bytes, Template] = {}

    def server_for(self, spec: TemplateSpec) -> ServerLink:
        """Return a template for this spec, or the node's own server if there is no room for one.

        Raises OSError if this process is out of file descriptors.
        """
        key = msgpack.encode(spec)
        template = self._by_spec.pop(key, None)
        if not (template and template.can_fork):
            if not self._make_room():
                return self._forks
            template = Template(self._forks, spec)
        self._by_spec[key] = template
        return template

    def end_job(self, job_id: str) -> None:
        for key, template in list(self._by_spec.items()):
            if template.job_id == job_id:
                self._by_spec.pop(key).retire()

    def _make_room(self) -> bool:
        """Retire the idle template that was used longest ago, if need be. False if none is idle."""
        if len(self._by_spec) < MAX_TEMPLATES:
            return True
        for key, template in self._by_spec.items():
            if template.is_idle:
                self._by_spec.pop(key).retire()
                return True
        return False
