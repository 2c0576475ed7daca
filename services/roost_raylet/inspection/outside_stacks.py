"""Reads a Python process's stacks from its memory, with py-spy.

That needs no help from the process and never attaches to it, so it works while a call keeps the
GIL, and a stopped process stays stopped.
"""

import asyncio
import json
import subprocess
from functools import cache
from typing import Any

from roost.protocol.stack_merging import merged
from roost.protocol.stacks import CallStack

# A process that runs may change its stacks in the middle of a read, which then fails.
_TRIES = 3
_NOT_PERMITTED = (
    "this node may not read its memory. That needs Linux with kernel.yama.ptrace_scope at 0, or at "
    "1 for a worker, its forks and a driver; or else the capability SYS_PTRACE for the raylet"
)


class StacksUnreadable(Exception):
    """A process's stacks could not be read. The text says why."""


async def read_stacks(pid: int) -> list[CallStack]:
    """Return a process's threads, the main one first. Raises `StacksUnreadable`."""
    command = [await asyncio.to_thread(_py_spy), "dump", "--nonblocking", "--json", f"--pid={pid}"]
    for _ in range(_TRIES):
        code, output, errors = await _run(command)
        if code == 0:
            threads = sorted(json.loads(output), key=lambda each: each["os_thread_id"] != pid)
            return merged(
                (
                    _name_of(thread, pid),
                    [(x["name"], x["filename"], x["line"]) for x in reversed(thread["frames"])],
                    thread["owns_gil"],
                )
                for thread in threads
            )
        # py-spy has one exit status for every failure, and its own advice is to use sudo.
        if "permission denied" in errors.lower() or "not permitted" in errors.lower():
            raise StacksUnreadable(_NOT_PERMITTED)
    raise StacksUnreadable(f"py-spy failed: {errors.strip().partition(chr(10))[0] or code}")


def _name_of(thread: dict[str, Any], pid: int) -> str:
    """Name a thread. None has a name in a process that has not imported `threading`."""
    unnamed = "MainThread" if thread["os_thread_id"] == pid else thread["thread_id"]
    return str(thread["thread_name"] or unnamed)


async def _run(command: list[str]) -> tuple[int | None, bytes, str]:
    try:
        spy = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
    except OSError as error:
        raise StacksUnreadable(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        output, errors = await spy.communicate()
    finally:
        if spy.returncode is None:
            spy.kill()
    return spy.returncode, output, errors.decode(errors="replace")


@cache
def _py_spy() -> str:
    """Return the program that was installed with Roost, whose folder need not be on PATH."""
    from importlib import metadata

    installed = (
        file for each in metadata.distributions(name="py-spy") for file in each.files or ()
    )
    return next((str(file.locate()) for file in installed if file.name == "py-spy"), "py-spy")
