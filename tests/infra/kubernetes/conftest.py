"""The Kubernetes cluster of TEST_KUBECONFIG, and a namespace in it for each test."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.infra.kubernetes.api import NAMESPACE_PREFIX, Api, ignoring
from tests.infra.kubernetes.control_plane import ControlPlane
from tests.infra.kubernetes.pods import required
from tests.support.waiting import wait_until

_OWN_CRD = Path(__file__).with_name("podgroup-crd.yaml")


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    # Not KUBECONFIG, which is often set for a cluster that no test may touch.
    kubeconfig = required("TEST_KUBECONFIG")
    required("TEST_ROOST_IMAGE")
    if not shutil.which("kubectl"):
        pytest.skip("kubectl is not on PATH")
    plane = ControlPlane(kubeconfig)
    crd = YAML(typ="safe").load(Path(os.environ.get("PODGROUP_CRD") or _OWN_CRD))
    with contextlib.closing(Api(plane, "default", tmp_path_factory.mktemp("api"))) as api:
        with ignoring(409):
            api.create(crd)
        wait_until(lambda: _serves(api, "PodGroup"))
    return plane


def _serves(api, kind):
    with ignoring(404, 429):
        return api.list(kind) is not None
    return False


@pytest.fixture
def api(control_plane, tmp_path_factory, request):
    namespace, failed = f"{NAMESPACE_PREFIX}{uuid.uuid4().hex[:8]}", request.session.testsfailed
    with contextlib.closing(Api(control_plane, namespace, tmp_path_factory.mktemp("api"))) as api:
        api.open_namespace()
        yield api
        if request.session.testsfailed > failed:
            print(api.report())
        api.delete_namespace()
