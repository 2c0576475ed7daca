"""Admits the drivers that attach to this node, and starts and ends their jobs at the GCS.

Each driver is one job, which ends when its link closes. A remote driver's link outlasts a broken
connection: see `remote_links`. Output and reasons from any node reach the driver through here.
"""

import asyncio
import contextlib
import hmac
from typing import NoReturn

import structlog
from msgspec import msgpack

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import driver_gone
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.reasons import Outlook
from roost.internal.calls_pb2 import Call, EndJob
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import JobSpec
from roost.protocol.output_pieces import OutputPiece
from roost.protocol.wire import VERSIONS
from roost.rpc.channels import WRONG_TOKEN
from roost.system.concurrency import first_to_end
from roost_raylet.clients.client import Client, HomeParts
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.links.client_links import Link
from roost_raylet.links.peers import Peers
from roost_raylet.links.remote_links import RemoteLink
from roost_raylet.logs.buffer import ProcessLog
from roost_raylet.logs.keeper import MAX_WORKER_LOG_BYTES, LogKeeper
from roost_raylet.processes.output import MAX_UNSENT_BYTES

# The subject of what a driver is told while nothing can be decided.
NEW_WORK = "new work"
_MAX_REASONS_SHOWN = 1000
_CHECK_REDIS_S = 5.0
# A little less than a driver waits, so that it hears the cause.
_GCS_TIMEOUT_S = 25.0

log = structlog.get_logger()


class Driver:
    """One attached driver, and what it has been shown."""

    def __init__(self, client: Client) -> None:
        self.client = client
        # Until it has had Welcome, a driver would take any other message for a refusal.
        self.welcomed = False
        self.shown: set[tuple[str, ...]] = set()
        self.lines_dropped = 0

    @property
    def is_away(self) -> bool:
        link = self.client.link
        return isinstance(link, RemoteLink) and link.is_away


class Drivers:
    """The drivers of this node, by job id."""

    def __init__(
        self, home: HomeParts, peers: Peers, reporter: Reporter, logs: LogKeeper, token: str
    ) -> None:
        self._home = home
        self._peers = peers
        self._reporter = reporter
        self._logs = logs
        self._token = token.encode()
        self._drivers: dict[str, Driver] = {}
        # Jobs whose driver has gone, but which are still reported. A report without them could
        # overtake their last calls to the GCS, and void those.
        self._ending: set[str] = set()

    @property
    def job_ids(self) -> list[str]:
        """The jobs that this node's reports list."""
        return [*self._drivers, *sorted(self._ending)]

    @property
    def away_job_ids(self) -> list[str]:
        return [job_id for job_id, driver in self._drivers.items() if driver.is_away]

    @property
    def local_pids(self) -> list[int]:
        """The processes of the drivers that are on this machine."""
        return [pid for driver in self._drivers.values() if (pid := driver.client.link.local_pid)]

    def client(self, job_id: str) -> Client | None:
        """Return a job's driver, once it may be sent messages."""
        driver = self._drivers.get(job_id)
        return driver.client if driver and driver.welcomed else None

    def job(self, job_id: str) -> p.JobInfo | None:
        return driver.client.job if (driver := self._drivers.get(job_id)) else None

    def accept(self, link: Link) -> None:
        """Take a new link, and start a job if its Attach has the right token and versions."""

        def on_first(messages: list[p.Message]) -> None:
            """Attach the driver if its first message has the right token and versions."""
            if not messages:
                return
            hello = messages[0]
            if not (
                isinstance(hello, p.Attach)
                and hmac.compare_digest(hello.token.encode(), self._token)
            ):
                _dismiss(link, p.Goodbye(WRONG_TOKEN, wrong_token=True))
            elif hello.versions != VERSIONS:
                detail = f"the driver runs {hello.versions}, but the cluster runs {VERSIONS}"
                _dismiss(link, p.Goodbye(detail))
            else:
                self._attach(link, hello)

        link.on_messages = on_first

    def dismiss(self, job_id: str, detail: str, bad_argument: bool = False) -> None:
        """Tell a job's driver why it must go, and close its link."""
        if driver := self._drivers.get(job_id):
            _dismiss(driver.client.link, p.Goodbye(detail, bad_argument=bad_argument))

    def _attach(self, link: Link, hello: p.Attach) -> None:
        """Start a driver's job at the GCS, and welcome the driver once that has been logged."""
        me = self._home.me
        job = p.JobInfo(self._home.background.new_id(), hello.namespace, me, hello.options)
        client = Client(self._home, link, job)
        client.handlers[p.ScriptModules] = lambda found: self._peers.send(found.host, found)
        own_log = ProcessLog(job.id, job.id, (job.id,), MAX_WORKER_LOG_BYTES)
        client.handlers[p.DriverOutput] = lambda output: self._keep(own_log, output)
        self._drivers[job.id] = Driver(client)
        link.on_close = lambda: self._detach(job.id)
        if isinstance(link, RemoteLink):
            link.on_away_changed = lambda: self._on_away_changed(job.id)
        spec = JobSpec(
            id=job.id,
            name=hello.name,
            namespace=job.namespace,
            home_id=p.id_of(me),
            home_address=p.address_of(me),
            payload=msgpack.encode(job.options),
            priority=job.options.priority,
            preemptible=job.options.preemptible,
            max_resources=hello.max_resources,
            queue=hello.queue,
            parent_id=hello.parent_id,
            parent_try=hello.parent_try,
            metadata=hello.metadata,
        )
        started = self._home.leader.call(Call(start_job=spec))
        self._reporter.changed()

        async def welcome() -> None:
            try:
                await first_to_end(started, self._give_up_in_an_outage())
            except Refused as refusal:
                bad_argument = refusal.code == RefusalCode.INVALID_ARGUMENT
                self.dismiss(job.id, f"the cluster refused the job: {refusal}", bad_argument)
            if driver := self._drivers.get(job.id):
                log.info("a driver attached", job=job.id, name=hello.name)
                driver.client.welcome({})
                driver.welcomed = True

        self._home.background.spawn(welcome())

    def _keep(self, own_log: ProcessLog, output: p.DriverOutput) -> None:
        for data, stderr, cut_bytes in output.pieces:
            self._logs.add(own_log, OutputPiece(data, stderr, cut_bytes=cut_bytes))

    async def _give_up_in_an_outage(self) -> NoReturn:
        """Raise Refused when Redis is found to be away, or the GCS has taken too long."""
        for _ in range(round(_GCS_TIMEOUT_S / _CHECK_REDIS_S)):
            await asyncio.sleep(_CHECK_REDIS_S)
            if self._home.leader.redis_trouble:
                break
        raise Refused(RefusalCode.UNAVAILABLE, str(self._home.leader.outage))

    def _on_away_changed(self, job_id: str) -> None:
        is_away = self._drivers[job_id].is_away
        log.info("a driver is away" if is_away else "a driver is back", job=job_id)
        self._reporter.changed()

    def _detach(self, job_id: str) -> None:
        """End the job of a driver whose link has closed."""
        unfinished = {each.id: each.wanted for each in self._home.backlogs if each.job.id == job_id}
        request, link = EndJob(id=job_id), self._drivers[job_id].client.link
        if isinstance(link, RemoteLink) and link.timed_out:
            request.disconnected_ms = round(link.grace_s * 1000)
        elif not self._drivers[job_id].client.has_ended_job:
            request.failure.code = Cause.DRIVER_DIED
        detail = cause_words(driver_gone(request))
        call = Call(end_job=request, unfinished_tasks=unfinished)

        async def end_job() -> None:
            with contextlib.suppress(Refused):
                await self._home.leader.call(call)
            self._ending.discard(job_id)
            self._reporter.urgent()

        self._ending.add(job_id)
        self._logs.hurry()
        log.info("a driver left", job=job_id, detail=detail)
        self._home.background.spawn(end_job())
        self._home.tasks.end_job(job_id, detail)
        self._drivers.pop(job_id).client.leave()
        self._reporter.urgent()

    def on_output(self, host: p.NodeRef, output: p.Output) -> None:
        """Pass output on to its driver, or drop and count it if the driver is not reading."""
        if (driver := self._drivers.get(output.job_id)) is None:
            return
        link = driver.client.link
        if len(link.unsent) > MAX_UNSENT_BYTES:
            driver.lines_dropped += output.text.count("\n") + 1
            return
        if driver.lines_dropped:
            text = f"{driver.lines_dropped:,} lines were dropped, as the driver did not read them"
            link.send(p.Output(output.job_id, "roost", text, stderr=True))
            driver.lines_dropped = 0
        link.send(output)

    def on_script_modules_requested(self, host: p.NodeRef, request: p.RequestScriptModules) -> None:
        if driver := self._drivers.get(request.job_id):
            driver.client.link.send(request)
        else:
            self._peers.send(host, p.ScriptModules(request.job_id, host, None))

    def on_show_reason(self, sender: p.NodeRef, message: p.ShowReason) -> None:
        """Pass a reason on to its driver, unless it is a repeat.

        Most are shown once for each subject and code, as the numbers in their detail change all the
        time.
        """
        reason, driver = message.reason, self._drivers.get(message.job_id)
        steady = reason.outlook == Outlook.NEVER or message.subject == NEW_WORK
        key = message.subject, reason.reason, reason.detail if steady else ""
        if (
            driver
            and driver.welcomed
            and key not in driver.shown
            and len(driver.shown) < _MAX_REASONS_SHOWN
        ):
            driver.shown.add(key)
            driver.client.link.send(message)


def _dismiss(link: Link, goodbye: p.Goodbye) -> None:
    link.send(goodbye)
    link.close()
