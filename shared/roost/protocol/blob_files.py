"""Reads and writes blobs, which are files. A raylet and the processes on its machine all call it.

A raylet's folder has two tiers: `memory`, a link into /dev/shm where there is one, and `disk`. A
blob stays in the tier where it was written, and never changes.

The raylet may give a freed blob's file to a new blob, whose writer overwrites it. So whoever reads
from memory holds a shared lock on the file. On Linux's tmpfs a mapping keeps that lock until it is
unmapped, in forked children too.
"""

import contextlib
import errno
import fcntl
import functools
import mmap
import os
import shutil
import weakref
from collections.abc import Iterator, Sequence
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import Any

from roost.protocol import Failure, ObjectId, Value, failed, hex_of

MEMORY, DISK = "memory", "disk"
SPILL_VARIABLE = "ROOST_SPILL_DIR"
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_SHARE_LEFT, _DISK_LEFT_BYTES = 0.05, 2**29
# Linux allows a process 65,530 mappings. Past this many, a read shares one, or copies.
_MAX_MAPPINGS = 30_000

# Every live mapping, to count them; and the newest of each blob, to share once there are too many.
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_latest: weakref.WeakValueDictionary[ObjectId, Any] = weakref.WeakValueDictionary()


def path_of(folder: Path, tier: str, blob: ObjectId) -> Path:
    """Return where a blob lies in a tier. A name that could leave the folder is not found."""
    name = hex_of(blob)
    if not (name.isascii() and name.isalnum()):
        raise FileNotFoundError(errno.ENOENT, f"{blob!r} is not the name of a blob")
    return folder / tier / name


def create(folder: Path, blob: ObjectId, size_bytes: int, in_memory: bool) -> BufferedWriter:
    """Open a new blob for writing, on disk if it does not fit in memory.

    All its space is taken at once, so that a full /dev/shm or disk shows before any is written.
    """
    if in_memory:
        with contextlib.suppress(OSError):
            return _allocate(path_of(folder, MEMORY, blob), size_bytes)
        # Readers look in memory first, where a reused file would show them another blob's bytes.
        path_of(folder, MEMORY, blob).unlink(missing_ok=True)
    check_disk(folder, size_bytes)
    return _allocate(path_of(folder, DISK, blob), size_bytes)


def write(
    folder: Path, blob: ObjectId, parts: Sequence[bytes | memoryview], in_memory: bool
) -> None:
    """Write a whole blob.

    This is faster than `create`, as it takes no memory ahead. If memory runs out, it starts again
    on disk.
    """
    if in_memory:
        try:
            with _open_to_overwrite(path_of(folder, MEMORY, blob)) as file:
                file.writelines(parts)
                file.truncate()
            return
        except OSError:
            remove(folder, blob)
    with create(folder, blob, sum(map(len, parts)), in_memory=False) as file:
        file.writelines(parts)


def check_disk(folder: Path, size_bytes: int) -> None:
    """Raise OSError unless the disk has space for this much and a margin for Redis and logs."""
    disk = shutil.disk_usage(folder / DISK)
    if disk.free - size_bytes < min(disk.total * _DISK_SHARE_LEFT, _DISK_LEFT_BYTES):
        raise OSError(
            errno.ENOSPC,
            f"{disk.free:,} bytes are left, too few for {size_bytes:,} more and a reserve",
        )


def open_blob(folder: Path, blob: ObjectId) -> BufferedReader:
    try:
        return _open_locked(path_of(folder, MEMORY, blob))
    except FileNotFoundError:
        return path_of(folder, DISK, blob).open("rb")


def has_readers(path: Path) -> bool:
    """True if a process has this file open or mapped, from when it was a blob in memory."""
    with path.open("rb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def mappings_keep_locks(folder: Path) -> bool:
    """True if `has_readers` sees a mapping whose file is closed. Raises OSError.

    It depends on the file system: overlayfs maps the file underneath, which has no lock.
    """
    path = path_of(folder, MEMORY, "/trial")
    try:
        path.write_bytes(b"x")
        with _open_locked(path) as file:
            content = _map(file)
        return content is not None and has_readers(path)
    finally:
        path.unlink(missing_ok=True)


def size_of(folder: Path, blob: ObjectId) -> int:
    """Return the size of a blob's file, or -1 if there is none."""
    for tier in (MEMORY, DISK):
        with contextlib.suppress(OSError):
            return path_of(folder, tier, blob).stat().st_size
    return -1


def view(folder: Path, blob: ObjectId) -> memoryview:
    """Map a blob, read-only and with no copy. The view stays valid after the blob is removed.

    Each call maps it anew. C code may ignore the read-only flag, as `torch.from_numpy` does, and
    what it writes must not show in any other read of the object.
    """
    may_map = len(_mappings) < _MAX_MAPPINGS
    content = None if may_map else _latest.get(blob)
    if content is None:
        with open_blob(folder, blob) as file:
            content = _map(file) if may_map else None
            if content is None:
                return memoryview(file.read())
        _mappings[id(content)] = _latest[blob] = content
    return memoryview(content).cast("B").toreadonly()


def remove(folder: Path, blob: ObjectId) -> None:
    for tier in (MEMORY, DISK):
        with contextlib.suppress(OSError):
            path_of(folder, tier, blob).unlink()


def remove_folder(folder: Path) -> None:
    """Delete a raylet's folder, and the folders that its tiers link to."""
    for each in (*_linked_tiers(folder), folder):
        shutil.rmtree(each, ignore_errors=True)


def not_stored(error: OSError, node_id: str, folder: Path) -> Value:
    """Return the failure that takes the place of a value which could not be written."""
    where = f"{os.path.realpath(folder / DISK)} on node {node_id}"
    if error.errno not in NO_SPACE_ERRNOS:
        return failed(Failure.STORE_FULL, f"cannot store a value in {where}: {error.strerror}")
    return failed(
        Failure.OUT_OF_DISK,
        f"a value does not fit in the memory for objects, and the disk is full: {where}: "
        f"{error.strerror}. Drop references, free some space, or set {SPILL_VARIABLE} to a "
        "larger disk.",
    )


def _linked_tiers(folder: Path) -> Iterator[Path]:
    for tier in (MEMORY, DISK):
        with contextlib.suppress(OSError):
            yield (folder / tier).readlink()


def _open_locked(path: Path) -> BufferedReader:
    """Open a blob in memory, and keep its file from being reused until it is closed and unmapped.

    The blob may be freed, and its file found to have no readers, between the opening and the lock.
    The file has then left this path.
    """
    file = path.open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise FileNotFoundError(errno.ENOENT, "the blob was freed", str(path))
    except BaseException:
        file.close()
        raise
    return file


def _open_to_overwrite(path: Path) -> BufferedWriter:
    """Open a file for writing from its start. One that is there keeps its pages."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o666))


def _allocate(path: Path, size_bytes: int) -> BufferedWriter:
    file = _open_to_overwrite(path)
    try:
        file.truncate(size_bytes)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size_bytes)
    except BaseException as error:
        # Some file systems cannot allocate ahead.
        if getattr(error, "errno", None) not in (errno.EINVAL, errno.EOPNOTSUPP):
            file.close()
            path.unlink(missing_ok=True)
            raise
    return file


def _map(file: BufferedReader) -> Any:
    """Map a whole file into memory, or return None if the kernel refuses.

    It calls libc, since Python's own mmap keeps a descriptor open for each mapping. The pages are
    private, so C code that ignores the read-only flag neither crashes nor changes what other
    mappings show.
    """
    import ctypes

    size_bytes, access = os.fstat(file.fileno()).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size_bytes, access, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        return None
    content = (ctypes.c_char * size_bytes).from_address(address)
    weakref.finalize(content, _libc().munmap, address, size_bytes).atexit = False
    return content


@functools.cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_long, c_size_t, c_void_p

    libc = CDLL(None)
    libc.mmap.restype = c_void_p
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
