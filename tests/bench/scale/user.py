"""A user of the public API, in a process of its own so that the busy fleet does not delay it."""

import asyncio
import contextlib
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import grpc

from roost.rpc.channels import open_channel, token_metadata
from roost.v1 import control_plane_pb2 as v1
from roost.v1.control_plane_pb2_grpc import ControlPlaneStub

_PROBE_EVERY_S = 0.05
_TIMEOUT_S = 120


class User:
    """`await user.ask("Why", id=...)` gives the serialised reply, and the seconds that it took."""

    def __init__(self, pool):
        self._pool = pool

    async def connect(self, address, token):
        await self._there("connect", address, token)

    async def ask(self, method, **fields):
        return await self._there("ask", method, fields)

    async def longest_wait_s(self):
        """Return the longest that a probe has waited since the last call.

        A probe is a trivial request, which waits for one turn of the leader's loop.
        """
        return await self._there("longest_wait_s")

    async def _there(self, *call):
        return await asyncio.get_running_loop().run_in_executor(self._pool, _Client.do, *call)


@contextlib.contextmanager
def running_user():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield User(pool)


class _Client:
    """The gRPC client in the user's process, to which `User` forwards its calls."""

    current = None

    def __init__(self, address, token):
        self._stub, self._metadata = ControlPlaneStub(open_channel(address)), token_metadata(token)
        self._longest_s, self._probing = 0.0, threading.Lock()
        threading.Thread(target=self._probe, daemon=True).start()

    @classmethod
    def do(cls, action, *arguments):
        if action == "connect":
            cls.current = cls(*arguments)
            return None
        return getattr(cls.current, action)(*arguments)

    def ask(self, method, fields):
        request, started_s = getattr(v1, f"{method}Request")(**fields), time.monotonic()
        reply = getattr(self._stub, method)(request, metadata=self._metadata, timeout=_TIMEOUT_S)
        took_s = time.monotonic() - started_s
        return reply.SerializeToString(), took_s

    def longest_wait_s(self):
        """Return the longest wait of a probe, and start afresh."""
        with self._probing:
            longest_s, self._longest_s = self._longest_s, 0.0
        return longest_s

    def _probe(self):
        while self is (_Client.current or self):
            with self._probing:
                started_s = time.monotonic()
                with contextlib.suppress(grpc.RpcError):
                    self.ask("CancelJob", {"job_id": "no-such-job"})
                self._longest_s = max(self._longest_s, time.monotonic() - started_s)
            time.sleep(_PROBE_EVERY_S)
