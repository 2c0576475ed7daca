"""Records what the load did and saw, in a file that outlives the processes that write to it."""

import json
import os
from collections import Counter, defaultdict


def note(path, kind, subject, **fields):
    """Append an entry in one write, so that lines neither mix nor are cut short by a kill."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(file, json.dumps({"kind": kind, "subject": subject, **fields}).encode() + b"\n")
    os.close(file)


class Journal:
    """Reads the journal's file as it grows."""

    def __init__(self, path):
        self.path = path
        path.touch()
        self._read_bytes = 0
        self._notes = defaultdict(dict)
        self._counts = Counter()

    def note(self, kind, subject, **fields):
        note(self.path, kind, subject, **fields)

    def __getitem__(self, kind):
        """Return, by subject, the latest entry of this kind that the file has so far."""
        self._read_on()
        return dict(self._notes[kind])

    def count(self, kind):
        """Return how many entries of this kind the file has so far."""
        self._read_on()
        return self._counts[kind]

    def _read_on(self):
        with self.path.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_bytes += len(line)
                entry = json.loads(line)
                self._notes[entry["kind"]][entry["subject"]] = entry
                self._counts[entry["kind"]] += 1
