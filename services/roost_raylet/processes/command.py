"""Replaces a child of the fork server with a submitted job's command. `launch` calls it."""

import os
import signal
import socket
from typing import NoReturn

from roost import protocol as p
from roost.protocol.wire import pack, printable
from roost.sdk.client.transport import SocketTransport
from roost_raylet.processes.activation import extend_search_paths

# The exit statuses that a shell would give.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_FOLDER_FIX = (
    "Upload the folder with `--working-dir .`, or submit from a folder that the node has, as in "
    "`cd / && roost submit ...`"
)


def execute_command(command: p.RunCommand, transport: SocketTransport) -> NoReturn:
    """Run the command in place of this process, in its folder and with its variables."""
    # A signal that this process ignores would stay ignored in the command.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)
    os.environ.update(command.variables)
    extend_search_paths(command)
    if folder := command.working_dir:
        try:
            os.chdir(folder)
            os.environ["PWD"] = os.getcwd()
        except (OSError, ValueError) as error:
            # In any other folder, the same words could name another program or other files.
            place = f"{folder!r} on {socket.gethostname()}"
            text = f"{place}: {_error_text(error)}. {_FOLDER_FIX}"
            _fail(transport, p.ExitKind.FOLDER_UNUSABLE, text, _NOT_EXECUTABLE)
    try:
        os.execvpe(command.words[0], command.words, os.environ)
    except (OSError, ValueError) as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        text = f"cannot run {command.words[0]!r}: {_error_text(error)}"
        _fail(transport, p.ExitKind.COMMAND_NOT_RUN, text, status)


def _error_text(error: OSError | ValueError) -> str | None:
    return error.strerror if isinstance(error, OSError) else str(error)


def _fail(transport: SocketTransport, kind: p.ExitKind, text: str, exit_status: int) -> NoReturn:
    """Tell the raylet why the command cannot start, for the job's output and record, and exit."""
    transport.send(pack([p.Exiting(kind, printable(text))]))
    os._exit(exit_status)
