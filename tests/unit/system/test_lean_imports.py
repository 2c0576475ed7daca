"""Tests that a service can start without importing the optional libraries that it does not use."""

import subprocess
import sys

SCRIPT = """
import gc, sys
from roost.system.lean_imports import lean_imports

with lean_imports():
    import structlog
print("rich" in sys.modules, gc.isenabled())
import rich.console
"""


def test_an_optional_library_is_left_out_but_can_be_imported_later():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "False True\n"
