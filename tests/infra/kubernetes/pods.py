"""The images that were given for testing, and worker groups that suit a small cluster."""

import os

import pytest

from tests.support import manifests

# CONTRIBUTING.md says what each of these holds.
IMAGE = os.environ.get("TEST_ROOST_IMAGE")
RAY_IMAGE = os.environ.get("TEST_RAY_IMAGE")
REDIS_IMAGE = os.environ.get("TEST_REDIS_IMAGE")
# A set-up command that never gets to the raylet. SIGUSR1 makes it fail.
IDLE = {"command": ["sh", "-c", "trap exit TERM; trap 'exit 3' USR1; echo idle; sleep 600 & wait"]}
NOWHERE = {"nodeSelector": {"roost.io/test": "nowhere"}}


def required(variable):
    """Return a variable's value, or skip the test if it has none."""
    if not (value := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set: see Testing on Kubernetes, in CONTRIBUTING.md")
    return value


def group(name, container=None, request="10m", **fields):
    """Return a group whose pods run. They request so little that any number of them fit."""
    found = manifests.group(name, container={"image": IMAGE} | (container or {}), **fields)
    found["template"]["spec"]["containers"][0]["resources"]["requests"] = {"cpu": request}
    return found


def unplaced(name, pod=None, **fields):
    """Return a group whose pods no node suits, so they never run."""
    return manifests.group(name, container={"image": IMAGE}, pod=NOWHERE | (pod or {}), **fields)
