"""Runs a runtime environment's `worker_process_setup_hook`, once, before a worker's first task."""

import importlib
import inspect
import os
import pickle
import traceback

from roost import protocol as p
from roost.sdk.worker.output import flush_output, print_error


def run_setup_hook(hook: p.SetupHook) -> None:
    """Load and call the hook. If that raises, print the traceback and end the process.

    The host takes an exit before the first lease for a failed environment, and quotes stderr.
    """
    try:
        if hook.pickled:
            function = pickle.loads(hook.pickled)
        else:
            module, _, name = hook.name.rpartition(".")
            function = getattr(importlib.import_module(module), name)
        if inspect.iscoroutinefunction(function):
            raise TypeError("the hook is an `async def`, and nothing would await it")
        function()
    except BaseException as error:
        try:
            frames = error.__traceback__ and error.__traceback__.tb_next
            print_error("".join(traceback.format_exception(type(error), error, frames)))
            flush_output()
        finally:
            os._exit(1)
