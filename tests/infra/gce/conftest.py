"""A fake Compute Engine for each test, and made-up credentials that lead only to it."""

import contextlib
import json

import pytest

from tests.infra.gce.constants import PROJECT
from tests.support.providers.cloud_machine import Boot
from tests.support.sandbox import Cluster


@pytest.fixture(scope="session")
def private_key():
    reason = "google-cloud-compute is missing: pip install '.[dev]'"
    pytest.importorskip("google.cloud.compute_v1", reason=reason)
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


@pytest.fixture
def cloud(private_key, monkeypatch, tmp_path):
    from tests.infra.gce.fake import FakeGce

    with contextlib.closing(FakeGce()) as cloud:
        account = {
            "type": "service_account",
            "project_id": PROJECT,
            "client_email": "made-up@example.invalid",
            "private_key": private_key,
            "token_uri": f"{cloud.url}/token",
        }
        (file := tmp_path / "credentials.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", f"{cloud.url}/compute/v1/")
        monkeypatch.setenv("no_proxy", "*")
        yield cloud


@pytest.fixture
def cluster(cloud):
    with (
        contextlib.closing(Boot(cloud.power_off)) as cloud.boot,
        contextlib.closing(Cluster()) as cluster,
    ):
        yield cluster
        print(cluster.logs())
