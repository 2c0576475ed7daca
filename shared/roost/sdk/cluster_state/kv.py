"""Reads and writes the cluster's key-value store, which Ray's libraries know as `internal_kv`.

Every job sees every key. An entry lasts until it is deleted, or the job that wrote it last ends.
Text is stored as UTF-8.
"""

from roost import protocol as p
from roost.sdk.client import runtime

# Ray's limit on the size of a pickled function is a little lower.
MAX_ENTRY_BYTES = 100 * 2**20

Text = str | bytes


def put(key: Text, value: Text, overwrite: bool = True, *, namespace: Text | None = None) -> bool:
    """Store a value, and return True if the key had one already.

    Without `overwrite`, that one stays. Raises ValueError if the store has no room.
    """
    session = runtime.session()
    entry = p.KvEntry(
        _key(namespace, key), _bytes("value", value), session.job.id, session.job.home
    )
    if (size_bytes := sum(map(len, entry.key)) + len(entry.value)) > MAX_ENTRY_BYTES:
        raise ValueError(
            f"an entry of the key-value store has at most {MAX_ENTRY_BYTES:,} bytes, and this one "
            f"has {size_bytes:,}: pass large data as an object, with `put` or `with_parameters`"
        )
    return bool(session.ask(p.KvPut(entry, bool(overwrite))).count)


def get(key: Text, *, namespace: Text | None = None) -> bytes | None:
    """Return a key's value, or None if it has none."""
    return runtime.session().ask(p.KvGet(_key(namespace, key))).value


def exists(key: Text, *, namespace: Text | None = None) -> bool:
    return bool(runtime.session().ask(p.KvList(_key(namespace, key), by_prefix=False)).keys)


def list_keys(prefix: Text, *, namespace: Text | None = None) -> list[bytes]:
    """Return the namespace's keys that start with `prefix`."""
    return runtime.session().ask(p.KvList(_key(namespace, prefix), by_prefix=True)).keys


def delete(key: Text, *, del_by_prefix: bool = False, namespace: Text | None = None) -> int:
    """Delete a key, or all keys that start with it, and return how many there were."""
    return runtime.session().ask(p.KvDelete(_key(namespace, key), bool(del_by_prefix))).count


def _key(namespace: Text | None, key: Text) -> p.KvKey:
    return _bytes("namespace", b"" if namespace is None else namespace), _bytes("key", key)


def _bytes(what: str, given: Text) -> bytes:
    if not isinstance(given, Text):
        raise TypeError(f"the {what} must be str or bytes, not {type(given).__name__}")
    return given.encode() if isinstance(given, str) else bytes(given)
