"""Tests of whatever needs Ray's wheel. `make test-libraries` runs them in an environment with it.

No test imports the wheel itself. It runs a program that does, where only loopback can be reached.
"""

import tempfile
from pathlib import Path

import pytest

from tests.libraries.running import Runner
from tests.support.isolation import NoIsolation, isolating_command


@pytest.fixture
def runner():
    """Runs programs and commands in namespaces of their own, with one folder for their files."""
    try:
        isolating_command()
    except NoIsolation as error:
        pytest.skip(str(error))
    # Not pytest's tmp_path, which is too long for the path of a unix socket.
    with tempfile.TemporaryDirectory(prefix="lib") as folder:
        yield Runner(Path(folder))
