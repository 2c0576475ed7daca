"""The entries of the key-value store, and the message that keeps their copies up to date.

The questions that read and write the store are in `questions`.
"""

from roost.protocol.records import Message, NodeRef, Record

# A namespace, and a key within it.
KvKey = tuple[bytes, bytes]


class KvEntry(Record):
    """A key's value, with the job that wrote it last. It is deleted when that job ends."""

    key: KvKey
    value: bytes
    job_id: str
    # The job's home, which keeps a copy. A detached actor's job has none.
    home: NodeRef


class KvCopy(Message):
    """From the head to a job's home: its copy of a key is now this entry, or is to be deleted."""

    key: KvKey
    entry: KvEntry | None
