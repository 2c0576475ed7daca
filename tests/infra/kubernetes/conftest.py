"""A real control plane for the session, and a namespace and a kubelet for each test."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.infra.kubernetes.api import Api, ignoring
from tests.infra.kubernetes.container import can_enter
from tests.infra.kubernetes.control_plane import PROGRAMS, ControlPlane
from tests.infra.kubernetes.kubelet import Kubelet
from tests.support.waiting import wait_until

_OWN_CRD = Path(__file__).with_name("podgroup-crd.yaml")


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}. Run scripts/install-kubernetes.sh")
    folder = tmp_path_factory.mktemp("kubernetes")
    with contextlib.closing(ControlPlane(folder)) as plane:
        plane.start_api()
        with contextlib.closing(Api(plane, "default", folder)) as api:
            api.create(YAML(typ="safe").load(Path(os.environ.get("PODGROUP_CRD") or _OWN_CRD)))
            wait_until(lambda: _serves(api, "PodGroup"))
        plane.start_controllers()
        yield plane
    shutil.rmtree(folder / "etcd")


def _serves(api, kind):
    with ignoring(404, 429):
        return api.list(kind) == []
    return False


@pytest.fixture
def api(control_plane, tmp_path_factory):
    namespace = f"test-{uuid.uuid4().hex[:8]}"
    with contextlib.closing(Api(control_plane, namespace, tmp_path_factory.mktemp("api"))) as api:
        api.open_namespace()
        yield api
        api.clear_namespace()


@pytest.fixture(scope="session")
def _namespaces(tmp_path_factory):
    if not can_enter(tmp_path_factory.mktemp("root")):
        pytest.skip("test pods need Linux 5.12 or later, with user namespaces allowed")


@pytest.fixture
def kubelet(_namespaces, api, tmp_path_factory):
    with contextlib.closing(Kubelet(api, tmp_path_factory.mktemp("kubelet"))) as kubelet:
        yield kubelet
        # pytest shows this only when the test has failed.
        print(kubelet.logs())
