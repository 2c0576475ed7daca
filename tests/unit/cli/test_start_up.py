"""Tests that the commands which people run most load nothing slow that they do not use."""

import subprocess
import sys


def test_status_loads_no_library_of_the_services():
    code = "import sys, roost_cli.commands.queries; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"msgspec", "psutil", "redis", "prometheus_client"}.intersection(loaded)
