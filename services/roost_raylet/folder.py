"""A raylet's private folder, which holds its unix socket and its blobs."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from roost.bus.errors import ClusterError
from roost.sdk.transport import SocketTransport
from roost.sdk.wire import SOCKET_NAME, is_private, raylet_folder


@contextlib.contextmanager
def private_folder(address: str) -> Iterator[tuple[Path, socket.socket | None]]:
    """The folder, and its listening socket unless the folder's usual name is taken.

    Drivers then come by gRPC. After `kill -9` it is the fork server that removes the folder.
    """
    folder = raylet_folder(address)
    with contextlib.ExitStack() as stack:
        try:
            listener = None
            if _claim(folder, address):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(folder / SOCKET_NAME))
                listener.listen()
                listener.setblocking(False)
            else:
                folder = Path(tempfile.mkdtemp(prefix="roost-"))
        except OSError as error:
            raise ClusterError(f"cannot use {folder}: {error.strerror}. Set TMPDIR.") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder, listener


def _claim(folder: Path, address: str) -> bool:
    # A raylet in another network namespace may have the same address.
    if other := SocketTransport.find(address):
        other.close()
        return False
    if is_private(folder):
        shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True
