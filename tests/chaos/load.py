"""The load: two drivers, a submitted job, and a gRPC client that makes groups, jobs and nodes."""

import itertools
import sys
import threading
import time
from pathlib import Path

import grpc

from roost.core.model.crash_loops import MAX_JOB_RETRIES
from tests.chaos import pace
from tests.support.control_client import shape

DRIVER = Path(__file__).with_name("driver.py")

# Each burst starts up to two raylets, which is the costliest part of the load.
BURST_EVERY_S = 60.0
BURST_S = 4.0


class Driver:
    """One process that runs `driver.py`, and its output."""

    def __init__(self, cluster, journal, name, address):
        self._cluster, self._journal, self.name = cluster, journal, name
        self._env = {"ROOST_ADDRESS": address, "ROOST_TOKEN": cluster.token}
        self._output = cluster.state_dir / "logs" / f"driver-{name}.txt"
        # A fault sets this if it may end the driver's job.
        self.may_end = False
        self._start()

    def restart(self):
        assert self.may_end, f"the {self.name} driver ended:\n{self.said()[-2000:]}"
        self.may_end = False
        self._start()

    def said(self):
        return self._output.read_text()

    def _start(self):
        command = sys.executable, DRIVER, self.name
        with self._output.open("w") as output:
            self.process = self._cluster.spawn(
                *command, self._journal.path, env=self._env, stdout=output, stderr=output
            )


class SubmittedJob:
    """A job with retries that runs `driver.py` on a worker node, until it is cancelled."""

    name = "submitted"

    def __init__(self, control, journal):
        self._control, self._journal = control, journal
        command = [sys.executable, str(DRIVER), self.name, str(journal.path)]
        control.SubmitJob(
            job_id=self.name, command=command, shape=shape(CPU=0.25), retries=MAX_JOB_RETRIES
        )

    def tries(self):
        """Return, by the number of each try that has got going, the id of its node."""
        return {number: note["node"] for number, note in self._journal["try"].items()}

    def order(self, verb, seed):
        """Have the job "make" or "read" objects. Return a function that gives its note of that."""
        self._journal.note("order", verb, seed=seed)
        pace.ask_for_a_round(self._journal.path)
        return lambda: self._journal[verb].get(seed)

    def said(self):
        replies = self._control.ReadJobOutput(job_id=self.name)
        return b"".join(reply.data for reply in replies).decode()


class _Stopped(Exception):
    """Raised in the API client's thread when it is abandoned while it retries a call."""


class ApiClient(threading.Thread):
    """A thread that creates groups and jobs through the gRPC API.

    It makes each call twice, as a client does that has missed the answer.
    """

    name = "api"

    def __init__(self, control, journal):
        super().__init__(daemon=True)
        self._control, self._journal = control, journal
        self._stopping, self._abandoned = threading.Event(), threading.Event()
        # A line for each time that a job's command ran.
        self.runs = journal.path.with_name("runs")
        self.runs.touch()

    def stop(self, timeout_s):
        self._stopping.set()
        self.join(timeout_s)
        self._abandoned.set()

    def run(self):
        try:
            self._go_round()
        except _Stopped:
            pass
        except grpc.RpcError as error:
            self._journal.note("wrong", f"a call failed: {error.code()}: {error.details()}")

    def _go_round(self):
        kept, burst, burst_at_s = [], None, -BURST_EVERY_S
        for number in itertools.count():
            began_s = time.monotonic()
            kept.append(self._create(f"g{number}", [shape(CPU=0.25)] * 2, "SPREAD"))
            if len(kept) > 3:
                self._remove(kept.pop(0))
            if number % 3 == 0:
                self._submit(f"j{number}")
            if burst and began_s > burst_at_s + BURST_S:
                self._remove(burst)
                burst = None
            elif began_s > burst_at_s + BURST_EVERY_S:
                burst = self._create(f"b{number}", [shape(burst=1)] * 2, "STRICT_SPREAD")
                burst_at_s = began_s
            self._journal.note("round", self.name, began_s=began_s)
            pace.rest(self._journal.path, began_s)
            if self._stopping.is_set():
                break
        if burst:
            self._remove(burst)

    def _create(self, id, bundles, strategy):
        self._call("CreateGroup", group_id=id, bundles=bundles, strategy=strategy)
        self._journal.note("group", id)
        return id

    def _remove(self, id):
        self._journal.note("given up", id)
        self._call("RemoveGroup", group_id=id)
        self._journal.note("removed", id)

    def _submit(self, id):
        command = ["sh", "-c", 'echo "$0" >> "$1"; echo "$0"; sleep 0.5', id, str(self.runs)]
        self._call("SubmitJob", job_id=id, command=command, shape=shape(CPU=0.25))
        self._journal.note("job", id)

    def _call(self, method, **fields):
        answers = 0
        while answers < 2:
            try:
                getattr(self._control, method)(**fields)
                answers += 1
            except grpc.RpcError as error:
                if self._abandoned.wait(0.1):
                    raise _Stopped from None
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    raise
