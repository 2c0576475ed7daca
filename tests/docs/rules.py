"""Finds the mistakes in a page's blocks that show without running them, so in every block."""

import ast
import json
import re
import subprocess

import typer

from roost_cli.main import app

_KINDS = (
    *("python", "sh", "console", "output", "yaml", "json", "scenario"),
    *("usage", "diagram", "mermaid"),
)
# What would leave the test's sandbox: other tools, and addresses that the test did not set up.
_REACHES_OUT = re.compile(
    r"(^|[|&;(] *)(aws|docker|gcloud|git|helm|kubectl|make|pip|prometheus|sudo) "
    r"|--host\b|--ray\b|--yes\b|ROOST_REDIS_URL=|python (-m )?tests\b"
    r"|(\d+\.\d+\.\d+\.\d+|localhost):(?!8000\b)\d"
)
_ROOST = typer.main.get_command(app)


def mistakes(page):
    for index, block in enumerate(page.blocks):
        for mistake in _of_block(block, page.blocks[:index], page.blocks[index + 1 :]):
            yield f"{block.place}: {mistake}"


def _of_block(block, earlier, later):
    for command in block.commands():
        yield from _of_command(command)
    if block.kind == "usage":
        for synopsis in re.split(r"\n(?=\S)", block.text):
            yield from unknown_words(synopsis.replace("|", " "))
    if block.kind == "mermaid":
        yield from _of_sequence_diagram(block.text)
    if parse := {"python": ast.parse, "json": json.loads}.get(block.kind):
        try:
            parse(block.text)
        except (SyntaxError, ValueError) as error:
            yield str(error)
    if not block.not_run:
        yield from _of_block_that_runs(block, earlier, later)


def _of_block_that_runs(block, earlier, later):
    if block.kind not in _KINDS:
        yield f"give it one of the kinds {', '.join(_KINDS)}, or say why it is not run"
    if block.kind == "console" and not block.text.startswith("$ "):
        yield "a console block starts with `$ `"
    if block.kind == "output" and (not earlier or earlier[-1].not_run or earlier[-1].file):
        yield "the block before this output is not run"
    for command in filter(_REACHES_OUT.search, block.commands()):
        yield f"`{command}` would reach outside the test, so say why the block is not run"
    used = " ".join(command for each in later if not each.not_run for command in each.commands())
    if block.file and block.file not in used:
        yield f"no later command uses {block.file}"


def _of_sequence_diagram(text):
    """Yield a complaint for each line outside the small part of Mermaid that the pages use."""
    first, _, rest = text.partition("\n")
    if first != "sequenceDiagram":
        yield "a mermaid block starts with `sequenceDiagram`"
    participants = set()
    for line in map(str.strip, rest.splitlines()):
        if declared := re.fullmatch(r"participant (\w+)", line):
            participants.add(declared[1])
            continue
        # To Mermaid, `;` ends a statement and `#` starts a comment.
        message = re.fullmatch(r"(\w+)->>(\w+): [^;#]+", line)
        if not message or not participants.issuperset(message.groups()):
            yield f"`{line}` is not a message between declared participants"


def _of_command(command):
    if error := subprocess.run(["bash", "-nc", command], capture_output=True, text=True).stderr:
        yield error
    yield from unknown_words(command)


def unknown_words(text):
    """Yield a complaint for each command or option in the text that `roost` does not have."""
    for call in re.findall(r"(?:^|[|&;(] *|-- |head |=\S+ )roost ([^|&;#)]*)", text):
        words, command = re.sub(r"[][,\\]", " ", call).split(), _ROOST
        while words and hasattr(command, "commands") and re.fullmatch("[a-z]+", words[0]):
            name = words.pop(0)
            if name not in command.commands:
                yield f"roost has no command {name}"
                return
            command = command.commands[name]
        known = {"--help"}.union(*(each.opts + each.secondary_opts for each in command.params))
        ours = words[: words.index("--")] if "--" in words else words
        for option in (word.partition("=")[0] for word in ours if word.startswith("--")):
            if option not in known:
                yield f"roost {command.name} has no option {option}"
