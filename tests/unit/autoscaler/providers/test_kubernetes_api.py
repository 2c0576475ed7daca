"""Tests Kubernetes credentials, and the answers that a real API server does not give on demand."""

import asyncio
import contextlib
import json
import ssl

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.interface import ProviderContext, ProviderError
from roost_autoscaler.providers.kubernetes import watch
from roost_autoscaler.providers.kubernetes.api import PODS, KubernetesApi
from tests.support.certificates import Authority


def kubeconfig(server, user, **cluster):
    return json.dumps(
        {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server} | cluster}],
            "users": [{"name": "u"} | user],
        }
    )


@pytest.fixture
async def api(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    api = KubernetesApi(ProviderContext(StateDir(tmp_path), "ours", LOOPBACK), "")
    yield api
    await api.close()


@contextlib.asynccontextmanager
async def serving(folder, handler):
    application = web.Application()
    application.router.add_route("*", "/api/v1/namespaces/default/pods", handler)
    async with Server(application, host=LOOPBACK) as server:
        user = {"user": {"token": "t"}}
        (folder / "config").write_text(kubeconfig(f"http://{LOOPBACK}:{server.port}", user))
        yield


async def test_missing_credentials_are_named(api):
    with pytest.raises(ProviderError, match=r"no Kubernetes credentials.*set KUBECONFIG"):
        await api.list_all(PODS)


@pytest.mark.parametrize(
    "content",
    ["", "users: [token: hunter2: {", kubeconfig(f"http://{LOOPBACK}:1", {"token": "hunter2"})],
)
async def test_a_broken_kubeconfig_is_named_and_not_quoted(api, tmp_path, content):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ProviderError, match="cannot use the Kubernetes credentials") as raised:
        await api.list_all(PODS)
    assert "hunter2" not in str(raised.value)


async def test_throttling_is_waited_out_a_few_times_and_then_named(api, tmp_path):
    refusals = [2]

    async def throttle(_):
        refusals[0] -= 1
        if refusals[0] < 0:
            return web.json_response({"items": [], "metadata": {"resourceVersion": "7"}})
        return web.Response(status=429, text="Too many requests", headers={"Retry-After": "0"})

    async with serving(tmp_path, throttle):
        assert await api.list_all(PODS) == ([], "7")
        refusals[0] = 100
        with pytest.raises(ProviderError, match=r"\(429\): Too many requests\. It is throttling"):
            await api.list_all(PODS)


async def test_a_queue_that_volcanos_webhook_misses_is_named(api, tmp_path):
    async def deny(_):
        message = 'admission webhook "validatepod.volcano.sh" denied the request: no queue "team"'
        return web.json_response({"message": message}, status=400)

    async with serving(tmp_path, deny):
        with pytest.raises(ProviderError, match=r'"team"\. Create or open that queue'):
            await api.create(PODS, {})


async def test_a_watch_resumes_from_its_bookmark(api, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_SHORTEST_WATCH_S", 0)
    versions = asyncio.Queue()

    async def answer(request):
        if "watch" not in request.query:
            return web.json_response({"items": [], "metadata": {"resourceVersion": "7"}})
        versions.put_nowait(request.query["resourceVersion"])
        bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}}
        return web.Response(text=json.dumps(bookmark) + "\n")

    async with serving(tmp_path, answer):
        pods = watch.PodWatch(api, "a=b", on_deleted=pytest.fail)
        assert await pods.pods() == []
        assert [await versions.get(), await versions.get()] == ["7", "9"]
        await pods.close()


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_ca_that_kubectl_takes_is_taken_by_a_strict_python(
    api, tmp_path, monkeypatch, trusted
):
    def as_from_python_3_13(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    async def answer(_):
        return web.json_response({"items": [], "metadata": {"resourceVersion": "7"}})

    # Like an older EKS cluster's, this CA lacks an extension that strict checking requires.
    issued = Authority(tmp_path).issue("api")
    if not trusted:
        Authority(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(issued.cert, issued.key)
    create = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    application = web.Application()
    application.router.add_get("/api/v1/namespaces/default/pods", answer)
    server = Server(application, host=LOOPBACK)
    await server.start_server(ssl=tls)
    async with server:
        url, ca = f"https://{LOOPBACK}:{server.port}", {"certificate-authority": str(issued.ca)}
        (tmp_path / "config").write_text(kubeconfig(url, {"user": {"token": "t"}}, **ca))
        if trusted:
            assert await api.list_all(PODS) == ([], "7")
        else:
            with pytest.raises(ProviderError, match="CERTIFICATE_VERIFY_FAILED"):
                await api.list_all(PODS)
