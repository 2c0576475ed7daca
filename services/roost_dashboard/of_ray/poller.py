"""Reads a Ray cluster every few seconds in a thread, and keeps the answers that viewers get.

Viewers never cause a reading, so the load on Ray does not depend on how many there are.
"""

import asyncio
import gc
import threading
import time
from http import HTTPStatus

import structlog

from roost.core.model.errors import InvalidInput
from roost.core.model.spec import ClusterSpec
from roost.ray_cluster.connection import RayConnection
from roost.ray_cluster.reading import read
from roost.system.errors import ClusterError
from roost_dashboard.errors import HttpError
from roost_dashboard.of_ray.answers import RayAnswerer, RayAnswers
from roost_dashboard.shared_cache import ANSWER_TIMEOUT_S

# Ray's autoscaler runs as often.
MIN_PAUSE_S = 5.0
_MAX_PAUSE_S = 60.0
# The last answers are stale once the next reading has taken this long.
MIN_OVERDUE_S = 30.0
# For a large cluster, the pause and that limit are this many times what its last reading took.
_TIMES_LAST_READING = 3
_CHECK_FIRST_S = 0.05

log = structlog.get_logger()


class RayPoller:
    """The latest answers about one Ray cluster, or why there are none."""

    def __init__(self, connection: RayConnection, spec: ClusterSpec | None) -> None:
        self._connection, self._answerer = connection, RayAnswerer(connection.address, spec)
        self._version = ""
        self._stopped = threading.Event()
        # The answers or the problem, and when that is stale. The thread replaces both at once.
        self._latest: tuple[RayAnswers | str, float] | None = None

    def start(self) -> None:
        # A daemon, so that a call to a frozen Ray does not delay the end of the process.
        threading.Thread(target=self._poll, name="poller", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    async def answers(self) -> RayAnswers:
        """Return the latest answers. Raises `HttpError` if Ray failed to give fresh ones."""
        deadline_s = time.monotonic() + ANSWER_TIMEOUT_S
        while self._latest is None and time.monotonic() < deadline_s:
            await asyncio.sleep(_CHECK_FIRST_S)
        at = self._connection.address
        latest, stale_s = self._latest or (f"Ray at {at} has yet to answer", 0.0)
        if isinstance(latest, str):
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, latest)
        if time.monotonic() > stale_s:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"a reading of Ray at {at} is overdue")
        return latest

    def _poll(self) -> None:
        problem = ""
        while not self._stopped.is_set():
            started_s = time.monotonic()
            latest = self._read()
            now_s = time.monotonic()
            allowed_s = _TIMES_LAST_READING * (now_s - started_s)
            pause_s = MIN_PAUSE_S
            if isinstance(latest, str):
                if latest != problem:
                    log.warning("Ray cannot be read", cause=latest)
                # It may come back as another cluster, with another version and token.
                problem, self._version = latest, ""
            else:
                if problem:
                    log.info("Ray answers again")
                problem, pause_s = "", min(max(pause_s, allowed_s), _MAX_PAUSE_S)
            self._latest = latest, now_s + pause_s + max(MIN_OVERDUE_S, allowed_s)
            # Each reading builds a whole state, and a service collects old garbage very seldom.
            gc.collect()
            self._stopped.wait(pause_s)

    def _read(self) -> RayAnswers | str:
        """Return the answers of a new reading, or else what went wrong."""
        try:
            self._version = self._version or self._connection.greet()
            return self._answerer.answers(read(self._connection), self._version)
        except (ClusterError, InvalidInput) as error:
            return str(error)
        except Exception:
            # The next reading may well be free of whatever Roost could not make sense of.
            log.exception("a reading could not be diagnosed")
            return "Ray's replies could not be diagnosed: see the dashboard's log"
