"""Save what a running Ray cluster replies to one reading: python record.py ADDRESS FILE.

Replies are kept as Ray's own bytes, so a wrong field number fails the tests. Fields that Roost
does not read are dropped, and with them the recording machine's paths and names.
"""

import base64
import json
import sys
from pathlib import Path

from roost.ray_cluster.connection import RayConnection
from roost.ray_cluster.reading import read


class Recorder(RayConnection):
    """A connection to Ray that keeps each call and its reply."""

    def __init__(self, address):
        super().__init__(address)
        self.calls = []

    def call(self, method, request=None, address="", *rest):
        reply = super().call(method, request, address, *rest)
        reply.DiscardUnknownFields()
        self.calls.append(
            {
                "raylet": address,
                "method": method.path,
                "request": _encoded(request),
                "reply": _encoded(reply),
            }
        )
        return reply


def _encoded(message):
    return "" if message is None else base64.b64encode(message.SerializeToString()).decode()


if __name__ == "__main__":
    recorder = Recorder(sys.argv[1])
    recorder.greet()
    if unseen := read(recorder).unseen:
        sys.exit(f"the reading is not whole: {unseen}")
    Path(sys.argv[2]).write_text(json.dumps(recorder.calls, indent=1) + "\n")
