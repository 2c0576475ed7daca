"""The processes that answer questions about the past: how many run, and for how long."""

import asyncio
import contextlib
import struct
import sys
from collections.abc import Awaitable, Callable
from enum import IntEnum

from google.protobuf.message import Message

from roost.core.model.errors import RefusalCode, Refused
from roost.internal.calls_pb2 import Refusal
from roost.rpc.message_limits import MAX_MESSAGE_BYTES
from roost.system.errors import Unavailable

MAX_AT_ONCE = 2
MAX_OPEN_QUESTIONS = 32
# A time slider asks again and again, and should not lose what a process has folded.
IDLE_KEPT_S = 120.0
# Half the limit of a message, which leaves room for what the GCS adds.
MAX_STATUS_BYTES = MAX_MESSAGE_BYTES // 2
# A kind, and the length of what follows.
FRAME = struct.Struct(">BI")


class FrameKind(IntEnum):
    """Of frame. Each question gets replies and then an end."""

    STATUS = 1
    WHY = 2
    HISTORY = 3
    EXPORT = 4
    REPLY = 5
    # Empty, or a refusal.
    END = 6
    TIMELINE = 7


# What a process folds for these serves the next question, so it finishes them even if the asker has
# gone. Otherwise a client with a short deadline would never get an answer. Any other question that
# is cancelled ends its process.
_KEEPS = (FrameKind.STATUS, FrameKind.WHY, FrameKind.TIMELINE)

Send = Callable[[bytes], Awaitable[None]]


def frame(kind: FrameKind, body: bytes) -> bytes:
    return FRAME.pack(kind, len(body)) + body


class Historians:
    """Its methods raise `Refused` and `Unavailable`. See `_KEEPS` on cancelling."""

    def __init__(self, at_once: int = MAX_AT_ONCE) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._open = 0
        self._working: set[asyncio.Task[Refusal]] = set()
        self._idle: dict[_Historian, asyncio.Task[None]] = {}

    async def ask(self, kind: FrameKind, request: Message) -> bytes:
        replies: list[bytes] = []

        async def keep(reply: bytes) -> None:
            replies.append(reply)

        await self.stream(kind, request, keep)
        return replies[0]

    async def stream(self, kind: FrameKind, request: Message, send: Send) -> None:
        if self._open >= MAX_OPEN_QUESTIONS:
            message = f"{MAX_OPEN_QUESTIONS} questions about the past are open, which is the limit"
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
        self._open += 1
        try:
            await self._slots.acquire()
            work = asyncio.create_task(self._work(frame(kind, request.SerializeToString()), send))
            self._working.add(work)
            work.add_done_callback(self._done)
            refusal = await (asyncio.shield(work) if kind in _KEEPS else work)
        finally:
            self._open -= 1
        if refusal.code:
            raise Refused(refusal.code, refusal.message)

    async def _work(self, question: bytes, send: Send) -> Refusal:
        historian = await self._take()
        refusal = await historian.answer(question, send)
        self._idle[historian] = asyncio.create_task(self._retire(historian))
        return refusal

    def _done(self, work: asyncio.Task[Refusal]) -> None:
        self._working.remove(work)
        self._slots.release()

    async def _take(self) -> "_Historian":
        while self._idle:
            historian, retiring = self._idle.popitem()
            retiring.cancel()
            if historian.is_alive:
                return historian
        return await _Historian.start()

    async def _retire(self, historian: "_Historian") -> None:
        """It is cancelled when the historian is taken again, and when the GCS stops."""
        try:
            await asyncio.sleep(IDLE_KEPT_S)
        finally:
            if self._idle.get(historian) is asyncio.current_task():
                del self._idle[historian]
                historian.end()
                await historian.ended()


class _Historian:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a historian needs both pipes")
        self._process, self._in, self._out = process, process.stdin, process.stdout

    @classmethod
    async def start(cls) -> "_Historian":
        command = sys.executable, "-P", "-m", "roost_gcs.history.historian"
        pipe = asyncio.subprocess.PIPE
        try:
            return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
        except OSError as error:
            raise Unavailable(f"cannot start to read the history: {error.strerror}") from None

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def answer(self, question: bytes, send: Send) -> Refusal:
        try:
            self._in.write(question)
            while True:
                kind, length = FRAME.unpack(await self._out.readexactly(FRAME.size))
                body = await self._out.readexactly(length)
                if kind == FrameKind.END:
                    return Refusal.FromString(body)
                await send(body)
        except asyncio.IncompleteReadError:
            self.end()
            raise Unavailable("the process that read the history has died") from None
        except BaseException:
            self.end()
            raise

    async def ended(self) -> None:
        await self._process.wait()

    def end(self) -> None:
        self._in.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
