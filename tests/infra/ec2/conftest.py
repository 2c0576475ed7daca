"""One emulated EC2 for all these tests, emptied after each."""

import contextlib
import os

import pytest

from tests.support.providers.cloud_machine import Boot
from tests.support.sandbox import Cluster


@pytest.fixture(scope="session")
def shared_cloud():
    # moto's default images take seconds to load, and the proxy checks the one image id itself.
    os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"
    pytest.importorskip("moto.server", reason="moto is missing: pip install '.[dev]'")
    from tests.infra.ec2.cloud import Cloud

    with contextlib.closing(Cloud()) as cloud:
        yield cloud


@pytest.fixture
def cloud(shared_cloud, monkeypatch):
    for name, value in shared_cloud.env.items():
        monkeypatch.setenv(name, value)
    yield shared_cloud
    shared_cloud.reset()


@pytest.fixture
def cluster(cloud):
    with (
        contextlib.closing(Boot(cloud.power_off)) as cloud.boot,
        contextlib.closing(Cluster()) as cluster,
    ):
        yield cluster
        print(cluster.logs())
