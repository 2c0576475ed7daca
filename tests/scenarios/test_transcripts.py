"""Tests each file in transcripts/, by running it on a virtual cluster and comparing what it prints.

A line that starts with `$` is a command: `$ verb [name] key=value ...`, with values in YAML, and
continued on lines that start with `>`. Lines that start with `#` are comments, and the rest is
expected output. A verb is a method of `Commands` or of `VirtualCluster`.

After a deliberate change, run with REWRITE=1 and read the diff.
"""

import os
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from roost.core.snapshot import capture, restore
from tests.scenarios.commands import Commands

TRANSCRIPTS = sorted(Path(__file__).with_name("transcripts").glob("*.txt"))


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_transcript(path):
    commands, printed = Commands(), []
    for block in blocks_of(path):
        printed.append(block)
        if block.startswith("$"):
            printed += run(commands, block)
    text = "\n".join(printed) + "\n"
    if os.environ.get("REWRITE"):
        path.write_text(text)
    assert text == path.read_text()
    assert commands.cluster.followed == commands.cluster.state


def blocks_of(path):
    """Return a transcript's commands, comments and blank lines, without the expected output."""
    return re.findall(r"^(?:\$.*(?:\n>.*)*|#.*|)$", path.read_text().strip(), re.MULTILINE)


def run(commands, block):
    line = block[1:].replace("\n>", " ")
    words, *pairs = re.split(r"\s+(\w+)=", line.strip())
    verb, *names = words.split()
    values = (YAML(typ="safe").load(value) for value in pairs[1::2])
    options = dict(zip(pairs[::2], values, strict=True))
    if hasattr(commands, verb):
        lines = list(getattr(commands, verb)(*names, **options) or ())
    else:
        getattr(commands.cluster, verb)(*names, **options)
        lines = []
    commands.cluster.settle()
    assert restore(capture(commands.cluster.state)) == commands.cluster.state
    return [*commands.news(), *lines]
