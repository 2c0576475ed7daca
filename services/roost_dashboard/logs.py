"""Turns a reply of `ReadLogs` into the JSON that the page reads, with text in place of bytes."""

import codecs
import json

from roost.rpc.as_json import to_json
from roost.v1.logs_pb2 import ReadLogsResponse


def logs_json(reply: ReadLogsResponse) -> bytes:
    content = to_json(reply)
    # A command's character may be split between two chunks of one stream.
    decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
    for shown, chunk in zip(content["chunks"], reply.chunks, strict=True):
        del shown["data"]
        shown["text"] = decoders[chunk.stderr].decode(chunk.data)
    return json.dumps(content, separators=(",", ":")).encode()
