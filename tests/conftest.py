"""Isolates every test from the user's cluster and cloud, and has the fixtures for real processes.

The sandbox and cluster fixtures fail at teardown if a process is left running.
"""

import contextlib
import os

import cloudpickle
import pytest

from tests.support.redis import running_redis
from tests.support.sandbox import Cluster, Sandbox


def pytest_configure():
    # No test may reach the cluster of whoever runs it.
    for name in [name for name in os.environ if name.startswith("ROOST_")]:
        if not name.endswith("_IMAGE"):
            del os.environ[name]
    # No test may use their cloud or Kubernetes credentials either.
    prefixes = ("AWS_", "KUBERNETES_", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # Google's libraries would otherwise look for a metadata service, and for gcloud's login.
    os.environ |= {"NO_GCE_CHECK": "true", "CLOUDSDK_CONFIG": os.devnull}
    os.environ |= dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), "127.0.0.1:1")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "KUBECONFIG"):
        os.environ[name] = os.devnull


def _fail_if_skipped(report):
    """Turn a skip into a failure if TEST_SKIP_NOTHING is 1 or names the test's folder."""
    scope = os.environ.get("TEST_SKIP_NOTHING")
    if report.skipped and scope and (scope == "1" or report.nodeid.startswith(scope)):
        report.outcome, report.longrepr = "failed", f"it would be skipped: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(scope="module", autouse=True)
def _api_tests_travel_by_value(request):
    """Pickle the code of the API's tests by value, as a script's is.

    Each new worker would otherwise import the test's module and pytest, which costs more than all
    else that it does. The functions of tests/support still travel by name.
    """
    by_value = request.module.__name__.startswith("tests.integration.api.")
    if by_value:
        cloudpickle.register_pickle_by_value(request.module)
    yield
    if by_value:
        cloudpickle.unregister_pickle_by_value(request.module)


def _cluster_starter():
    with contextlib.ExitStack() as stack:

        def start(file, *options, env=None):
            """Run `roost up` with `options` on a cluster file, given as text or as a dict."""
            cluster = Cluster()
            stack.callback(cluster.close)
            # pytest shows this only when the test has failed.
            stack.callback(lambda: print(cluster.logs()))
            cluster.up(file, *options, env=env)
            return cluster

        yield start


@pytest.fixture
def start_cluster():
    """Give a function that starts clusters, which are stopped when the test ends."""
    yield from _cluster_starter()


@pytest.fixture(scope="module")
def start_module_cluster():
    """Give a function that starts clusters, which are stopped when the module's tests end."""
    yield from _cluster_starter()


@pytest.fixture
def sandbox():
    """An empty state directory, with no cluster in it."""
    with contextlib.closing(Sandbox()) as sandbox:
        yield sandbox


@pytest.fixture
def redis_url():
    with running_redis() as url:
        yield url
