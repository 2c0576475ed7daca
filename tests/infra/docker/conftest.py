"""Fixtures for the tests that need a Docker engine. They skip if there is none."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.infra.docker.engine import COMMAND_TIMEOUT_S, built, docker, empty_registry


def pytest_collection_modifyitems(items):
    # These tests get a long timeout, as whichever runs first also builds an image.
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(COMMAND_TIMEOUT_S))


@pytest.fixture(scope="session")
def engine():
    if not shutil.which("docker"):
        pytest.skip("there is no `docker` on PATH: install Docker")
    if docker("info", check=False).returncode:
        pytest.skip("no Docker engine answers: start one, or set DOCKER_HOST")
    # Drivers run here, and need the image's minor version of Python.
    os.environ.setdefault("ROOST_BASE_IMAGE", f"python:3.{sys.version_info.minor}-slim")


@pytest.fixture(scope="session")
def image(engine):
    with built("--file=deploy/Dockerfile", "--build-arg=ROOST_BASE_IMAGE", ".") as name:
        yield name


@pytest.fixture
def registry():
    with empty_registry() as found:
        yield found
