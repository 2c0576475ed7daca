"""Stores uploads in Redis: the zip files and wheels that submitted jobs bring.

The GCS leader writes and deletes them, and the raylet that runs a job reads them. An upload has an
id, under which its content never changes. Its name leads to the last whole upload of that name.
"""

from collections.abc import AsyncIterator
from typing import Any

from roost.store.cluster_store import ClusterStore

MAX_UPLOAD_BYTES = 100 * 2**20
ALL_UPLOADS_BYTES = 512 * 2**20
TOO_LARGE = f"an upload may have at most {MAX_UPLOAD_BYTES // 2**20} MiB"
# Redis does nothing else while it syncs a write, and the leader must be able to renew its key.
MAX_CHUNK_BYTES = 2**20

# Every script takes KEYS: the upload, the sizes by id, the ids by name, the epoch. ARGV: the id,
# then as stated. An upload is a hash of its chunks by offset, and is whole once it has a `name`.

# Returns 0 unless the chunk is the next, or a repeat. ARGV: offset, data, and the name if it is the
# last.
_WRITE = """
if redis.call('HEXISTS', KEYS[1], ARGV[2]) == 1 then return 1 end
local size = redis.call('HGET', KEYS[2], ARGV[1]) or '0'
if size ~= ARGV[2] or redis.call('HEXISTS', KEYS[1], 'name') == 1 then return 0 end
redis.call('HINCRBY', KEYS[2], ARGV[1], #ARGV[3])
redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
if ARGV[4] ~= '' then
  redis.call('HSET', KEYS[1], 'name', ARGV[4])
  redis.call('HSET', KEYS[3], ARGV[4], ARGV[1])
end
return 1
"""
# ARGV: the leader's epoch.
_DELETE = """
if redis.call('GET', KEYS[4]) ~= ARGV[2] then return end
local name = redis.call('HGET', KEYS[1], 'name')
if name and redis.call('HGET', KEYS[3], name) == ARGV[1] then redis.call('HDEL', KEYS[3], name) end
redis.call('UNLINK', KEYS[1])
redis.call('HDEL', KEYS[2], ARGV[1])
"""
# Returns a chunk, '' at the end, or nothing unless the upload is whole. ARGV: offset.
_READ = """
if redis.call('HEXISTS', KEYS[1], 'name') == 0 then return end
return redis.call('HGET', KEYS[1], ARGV[2]) or ''
"""


class UploadGone(Exception):
    """Redis does not have the whole of an upload."""


async def write_chunk(store: ClusterStore, id: str, offset: int, data: bytes, name: str) -> bool:
    """Add a chunk, with `name` only if it is the last. False unless `offset` is the size so far."""
    return bool(await _run_script(store, _WRITE, id, offset, data, name))


async def read_upload(store: ClusterStore, id: str) -> AsyncIterator[bytes]:
    """Yield an upload's chunks. Raises `UploadGone`."""
    offset = 0
    while chunk := await _run_script(store, _READ, id, offset):
        offset += len(chunk)
        yield chunk
    if chunk is None:
        raise UploadGone


async def find_upload(store: ClusterStore, name: str) -> str:
    """Return the id of the upload with this name, or "" if there is none."""
    id: bytes | None = await store.redis.command("HGET", store.key("upload-names"), name)
    return (id or b"").decode()


async def upload_sizes(store: ClusterStore) -> dict[str, int]:
    """Return the bytes of each upload by its id, even of one that is not whole."""
    words = await store.redis.command("HGETALL", store.key("upload-sizes"))
    return {id.decode(): int(size) for id, size in zip(words[::2], words[1::2], strict=True)}


async def delete_upload(store: ClusterStore, epoch: int, id: str) -> None:
    """Delete an upload, unless `epoch` is not the leader's."""
    await _run_script(store, _DELETE, id, epoch)


async def _run_script(
    store: ClusterStore, script: str, id: str, *arguments: str | bytes | int
) -> Any:
    keys = map(store.key, (f"upload:{id}", "upload-sizes", "upload-names", "epoch"))
    return await store.redis.command("EVAL", script, 4, *keys, id, *arguments)
