"""Handles a working_dir or a module that is given as a URL.

The process that submits work only describes it. The installer of each node that needs it downloads
and unpacks it.
"""

import base64
import hashlib
import http.client
import io
import shutil
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from roost.config.runtime_env import BUCKET_SCHEMES
from roost.protocol.environments import Archive
from roost.sdk.runtime_env import archives, buckets

_SOCKET_TIMEOUT_S = 60.0
_BLOCK_BYTES = 2**20


def archive_at(url: str) -> Archive:
    """Return the `Archive` that stands for a URL, without fetching it.

    It is shown by the file's name, as the rest of an HTTP URL may hold a secret.
    """
    path = url if url.startswith(BUCKET_SCHEMES) else unquote(urlsplit(url).path)
    name = PurePosixPath(path).name
    return Archive("", hashlib.sha256(url.encode()).hexdigest(), name, url)


def unpack(archive: Archive, folder: Path) -> None:
    """Download an archive into a new folder. Raises ValueError.

    As in Ray, a zip file with one folder at its top stands for that folder. A wheel stays a file.
    """
    is_in_bucket = archive.url.startswith(BUCKET_SCHEMES)
    content = _joined(buckets.read(archive.url), archive.name) if is_in_bucket else _fetch(archive)
    if archive.is_wheel:
        folder.mkdir()
        (folder / archive.name).write_bytes(content)
        return
    staged = folder.with_name(f"{folder.name}.unpacked")
    try:
        archives.unpack(content, staged, archive.name)
        top = [each for each in staged.iterdir() if each.name != "__MACOSX"]
        has_one_folder = len(top) == 1 and top[0].is_dir()
        root = top[0] if has_one_folder else staged
        root.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses a redirect from https to http, or to any other scheme."""

    def redirect_request(self, request: urllib.request.Request, *rest: Any) -> Any:
        if (scheme := urlsplit(rest[-1]).scheme) not in ("https", request.type):
            raise urllib.error.URLError(f"it redirects from {request.type} to {scheme}")
        return super().redirect_request(request, *rest)


def _fetch(archive: Archive) -> memoryview:
    """Download the archive. Credentials in its URL are not passed on by a redirect."""
    parts = urlsplit(archive.url)
    host = parts.netloc.rpartition("@")[2]
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if parts.username:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    try:
        opener = urllib.request.build_opener(_SafeRedirects)
        with opener.open(request, timeout=_SOCKET_TIMEOUT_S) as reply:
            return _joined(_blocks(reply), archive.name, reply.length or 0)
    except urllib.error.HTTPError as error:
        cause = f"HTTP {error.code} {error.reason}"
    except OSError as error:
        cause = str(getattr(error, "reason", error))
    except http.client.HTTPException as error:
        # The error's text may repeat the URL.
        cause = type(error).__name__
    raise ValueError(f"cannot download {archive.name} from {host}: {cause}")


def _blocks(reply: http.client.HTTPResponse) -> Iterator[bytes]:
    while block := reply.read(_BLOCK_BYTES):
        yield block
    # `length` is what the server says is still to come.
    if reply.length:
        raise ConnectionError("the connection ended early")


def _joined(blocks: Iterable[bytes], name: str, stated_bytes: int = 0) -> memoryview:
    """Return a download's content, unless it is past the limit on an archive's size."""
    content, unread = io.BytesIO(), iter(blocks)
    while max(stated_bytes, content.tell()) <= archives.MAX_BYTES:
        if (block := next(unread, None)) is None:
            return content.getbuffer()
        content.write(block)
    raise ValueError(f"{name} is larger than the limit of {archives.MAX_BYTES // 2**20} MiB")
