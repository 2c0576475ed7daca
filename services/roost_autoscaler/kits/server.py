"""The HTTP server at which a launched node's bootstrap gets its secrets, its kit and its files.

It is not gRPC, as the bootstrap has only Python's standard library. It uses TLS if the cluster
does. Every request is a POST of JSON, signed with the token or, at `/ticket`, with a ticket.
"""

import asyncio
import contextlib
import hashlib
import hmac
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import IO, Any
from zipfile import BadZipFile

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from roost.kit.bootstrap import SIGNATURE_HEADER, KitFailure, sign
from roost.net.http_server import HttpServer
from roost.rpc.tls import Tls
from roost.state_dir.folder import FILES_FOLDER, TOKEN, StateDir
from roost.system.errors import ClusterError, Unavailable
from roost_autoscaler.kits.contents import KitContents, NodePlatform
from roost_autoscaler.kits.tickets import TicketClaim, Tickets

_MAX_REQUEST_BYTES = 4096
_CHUNK_BYTES = 2**18
# A node is told to ask again after this long, which is less than it waits for an answer.
_MAKING_WAIT_S = 20


class KitServer(HttpServer):
    """Serves nodes. `head_versions` returns what the head runs, or "" while there is none."""

    def __init__(
        self, state_dir: StateDir, tickets: Tickets, head_versions: Callable[[], str]
    ) -> None:
        self._state_dir, self._tickets, self._head_versions = state_dir, tickets, head_versions
        self._token = state_dir.require(TOKEN)
        self._contents = KitContents()
        self._manifests: dict[NodePlatform, asyncio.Task[dict[str, Any]]] = {}
        answers = {"/ticket": self._ticket, "/kit": self._kit, "/file": self._file}
        routes = [Route(path, _route(each), methods=["POST"]) for path, each in answers.items()]
        tls = Tls.current()
        config = uvicorn.Config(
            Starlette(routes=routes),
            ws="none",
            lifespan="off",
            access_log=False,
            log_config=None,
            log_level="error",
            timeout_graceful_shutdown=1,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    async def run_on(self, listener: socket.socket) -> None:
        """Serve until cancelled."""
        try:
            await self.serve([listener])
        finally:
            if self.started:
                await self.shutdown([listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers, as `run_service` has its own."""
        yield

    async def _ticket(self, request: "_SignedRequest") -> Response:
        claim = msgspec.json.decode(request.body, type=TicketClaim)
        return request.answer(*await self._tickets.redeem(claim, request.is_signed_with))

    async def _kit(self, request: "_SignedRequest") -> Response:
        """Answer with the list of the node's kit. Nodes that are alike wait for the same one."""
        self._require_token(request)
        node = msgspec.json.decode(request.body, type=NodePlatform)
        # The GCS would refuse such a node too, but only after a kit had been found for it.
        head = self._head_versions()
        if head and not node.head and not head.endswith(f" {node.minor}"):
            fix = "Pickled code needs one minor version throughout: change either's image"
            raise KitFailure("PYTHON_DIFFERS", f"it has {node.minor}, and the head {head}. {fix}")
        if (making := self._manifests.get(node)) is None:
            making = asyncio.create_task(asyncio.to_thread(self._contents.manifest, node))
            self._manifests[node] = making
        if not (await asyncio.wait([making], timeout=_MAKING_WAIT_S))[0]:
            raise Unavailable("it is still making this node's kit")
        if making.exception():
            self._manifests.pop(node, None)
        return request.answer(self._token, making.result())

    async def _file(self, request: "_SignedRequest") -> Response:
        self._require_token(request)
        sha256 = msgspec.json.decode(request.body, type=str)
        if archive := self._contents.archives.get(sha256):
            return StreamingResponse(_chunks(open(os.dup(archive.file.fileno()), "rb")))
        path = self._state_dir.path / FILES_FOLDER / sha256
        if not (re.fullmatch("[0-9a-f]{64}", sha256) and path.is_file()):
            raise KitFailure("KIT_FAILED", "the autoscaler no longer has a file that it needs")
        return StreamingResponse(_chunks(path.open("rb")))

    def _require_token(self, request: "_SignedRequest") -> None:
        if not request.is_signed_with(self._token):
            raise KitFailure("KIT_FAILED", "its token is not this cluster's")


class _SignedRequest:
    """A request's body and signature. See `roost.kit.bootstrap` for the other side."""

    def __init__(self, request: Request, body: bytes) -> None:
        self.body, self._path = body, request.scope["path"]
        self._signature = request.headers.get(SIGNATURE_HEADER, "").encode()

    def is_signed_with(self, key: str) -> bool:
        expected = sign(key, self._path.encode() + self.body)
        return hmac.compare_digest(self._signature, expected.encode())

    def answer(self, key: str, content: object) -> Response:
        """Return JSON with a signature that holds only for this request."""
        body = msgspec.json.encode(content)
        signature = sign(key, self._signature + hashlib.sha256(body).hexdigest().encode())
        return Response(body, headers={SIGNATURE_HEADER: signature})


def _route(
    answer: Callable[[_SignedRequest], Awaitable[Response]],
) -> Callable[[Request], Awaitable[Response]]:
    """Return a handler whose errors are a 4xx, at which a node gives up, or a 503."""

    async def handle(request: Request) -> Response:
        try:
            body = b""
            async for chunk in request.stream():
                if len(body := body + chunk) > _MAX_REQUEST_BYTES:
                    return PlainTextResponse("the request is too large", 413)
            return await answer(_SignedRequest(request, body))
        except KitFailure as failure:
            return PlainTextResponse(failure.details, 403, {"roost-code": failure.code})
        except (msgspec.DecodeError, UnicodeError, ClientDisconnect) as error:
            return PlainTextResponse(f"the autoscaler cannot read its request: {error}", 400)
        except (OSError, ImportError, BadZipFile) as error:
            return PlainTextResponse(f"the autoscaler cannot make its kit: {error}", 424)
        except ClusterError as error:
            return PlainTextResponse(str(error), 503)

    return handle


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    """Yield a file's content, and close it. Other readers may share its position."""
    with file:
        offset = 0
        while chunk := os.pread(file.fileno(), _CHUNK_BYTES, offset):
            offset += len(chunk)
            yield chunk
            # A fast reader would otherwise keep the loop from the autoscaler's heartbeats.
            await asyncio.sleep(0)
