"""Tests Redis by URL: a password, an ACL user, TLS, and Sentinel through a failover."""

import asyncio
import signal

import pytest
from redis.connection import parse_url

from roost.store.cluster_store import ClusterStore
from roost.store.redis_url import RedisUrl
from roost.system.errors import ClusterError, Unavailable
from tests.support.certificates import Authority
from tests.support.control_client import Control, cluster_file, shape
from tests.support.sentinel import ACL_USER, IN_URL, Replicated, Server, has_tls
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca")).issue("redis")


async def refusal(url):
    with pytest.raises(ClusterError) as raised:
        await ClusterStore.connect(url, "c")
    assert "secret" not in str(raised.value)
    return str(raised.value)


async def works(url):
    store = await ClusterStore.connect(url, "c")
    try:
        return await store.redis.command("SET", store.key("k"), 1) == b"OK"
    finally:
        await store.close()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("secret@127.0.0.1:1", "write redis://"),
        ("redis://:1/secret@127.0.0.1:1", "%XX"),
        ("redis://:12?secret=@127.0.0.1:1", "%XX"),
        ("unix://:1/secret@/redis.sock", "%XX"),
        ("rediss://127.0.0.1:1?ssl_cert_reqs=secret", "required or none"),
        ("redis://:secret", "HOST:PORT"),
        ("redis://127.0.0.1:1,127.0.0.1:2", "only redis+sentinel://"),
        ("redis://127.0.0.1:1/secret", "database"),
        ("redis://127.0.0.1:1?ssl_ca_certs=ca.crt", "option 'ssl_ca_certs' is not one of"),
        ("redis+sentinel://127.0.0.1:1/m?sentinel_password=a&secret=b", "option number 2"),
        ("redis+sentinel://:secret@127.0.0.1:1", "MASTER_NAME"),
        ("rediss://:secret@127.0.0.1:1?ssl_ca_certs=/no/ca", "cannot read ssl_ca_certs (/no/ca)"),
        ("rediss://127.0.0.1:1?ssl_ca_data=secret", "not a usable PEM"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, words):
    with pytest.raises(ClusterError) as raised:
        RedisUrl.parse(url)
    assert words in str(raised.value)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://localhost",
        "REDIS://:p%40ss%2F%25@10.0.0.1:6380/2",
        "redis://default:p@ss:word@my_redis.internal:6380/",
        "redis://:pw@[::1]:6380/1",
        "redis://[fe80::1%eth0]:6380",
        "redis://host/1?db=2&username=me@corp&password=a%26b&client_name=roost",
        "redis://:pw@host?password=&socket_timeout=5&health_check_interval=30&protocol=3",
        "rediss://:pw@host:6380/0?ssl_cert_reqs=required&ssl_check_hostname=0",
        "rediss://:pw@host?ssl_cert_reqs=none",
        "unix://:pw@/run/redis@main/redis.sock?db=3",
    ],
)
def test_a_url_means_what_it_does_to_redis_py(url):
    for text in (url, RedisUrl.parse(url).portable()):
        parsed, expected = RedisUrl.parse(text), parse_url(url)
        settings = parsed.settings(parsed.endpoints[0])
        settings["path"] = settings["unix_socket_path"]
        unused = {"connection_class", *parsed.overridden}
        assert {k: v for k, v in expected.items() if k not in unused}.items() <= settings.items()


async def test_a_password_an_acl_user_and_a_unix_socket(tmp_path):
    with Server(tmp_path, ACL_USER, "unixsocket r") as server:
        place = f"127.0.0.1:{server.port}"
        assert await works(f"redis://:{IN_URL}@{place}")
        assert await works(f"redis://roost:user-secret@{place}/3?client_name=a&protocol=3")
        assert server.client.info()["db3"]["keys"] == 1
        assert await works(f"unix://:{IN_URL}@{tmp_path}/{server.port}/r")
        for login in ("", ":wrong-secret@", f"roost:{IN_URL}@"):
            assert "refused the password" in await refusal(f"redis://{login}{place}")


async def test_a_redis_that_repeats_its_arguments_is_not_quoted(tmp_path):
    with Server(tmp_path, 'rename-command EVAL ""') as server:
        store = ClusterStore(f"redis://:{IN_URL}@127.0.0.1:{server.port}", "c")
        with pytest.raises(Unavailable, match=r"unknown command 'EVAL'$"):
            await store.redis.command("EVAL", "a job's secret")
        await store.close()


async def test_tls_with_a_ca_and_a_clients_certificate(tmp_path, issued):
    if not has_tls():
        pytest.skip("this Redis was built without TLS")
    with Server(tmp_path, tls=issued) as server:
        url = f"rediss://:{IN_URL}@127.0.0.1:{server.port}"
        trusting = f"{url}?ssl_ca_certs={issued.ca}"
        own = f"ssl_certfile={issued.cert}&ssl_keyfile={issued.key}"
        assert await works(f"{trusting}&{own}")
        assert await works(f"{url}?ssl_cert_reqs=CERT_NONE&{own}")
        assert "ssl_certfile" in await refusal(trusting)
        assert "is not trusted" in await refusal(url)
        assert "write rediss" in await refusal(url.replace("rediss", "redis"))


async def test_a_demoted_master_is_left_while_it_still_takes_writes(tmp_path):
    with Replicated() as stack:
        redis = stack.start(tmp_path, sentinels=1)
        assert "sentinel_password" in await refusal(redis.url.partition("?")[0])
        assert "No such master" in await refusal(redis.url.replace("/main", "/other"))
        # A sentinel that is down is passed over.
        stopped = stack.enter_context(Server(tmp_path, sentinel=True))
        stopped.process.send_signal(signal.SIGSTOP)
        store = await ClusterStore.connect(
            redis.url.replace("@", f"@127.0.0.1:{stopped.port},"), "c"
        )
        try:
            following = asyncio.ensure_future(anext(store.follow("s", 0)))
            blocked = asyncio.ensure_future(
                store.redis.read(store.key("never"), "0", 1, block_ms=60_000)
            )
            await asyncio.to_thread(wait_until, redis.ready)
            redis.sentinels[0].client.sentinel_failover("main")
            with pytest.raises(Unavailable, match="is no longer the master"):
                await blocked
            await store.redis.command("XADD", store.key("s"), "*", "b", "after")
            assert [entry.value for entry in await following] == [b"after"]
            assert redis.replica.client.xlen(store.key("s")) == 1
            assert store.redis.address == f"127.0.0.1:{redis.replica.port}"
        finally:
            await store.close()


@pytest.fixture
def replicated(tmp_path, issued):
    with Replicated() as stack:
        yield stack.start(tmp_path, tls=issued if has_tls() else None)


def test_a_cluster_carries_on_through_a_failover(replicated, start_cluster):
    cluster = start_cluster(
        cluster_file({"resources": {"CPU": 1}}), env={"ROOST_REDIS_URL": replicated.url}
    )
    control = Control(cluster.address, cluster.token)
    # This one has only the head's address, and is told the rest, CA included.
    elsewhere = {"ROOST_HOME": str(cluster.folder / "other"), "ROOST_REDIS_URL": ""}
    flags = "--address", cluster.address, "--resources", '{"far": 2}'
    cluster.spawn_roost("raylet", *flags, env=elsewhere | {"ROOST_TOKEN": cluster.token})
    control.CreateGroup(group_id="before", bundles=[shape(far=1)])
    wait_until(lambda: control.group("before").state == "CREATED" and not control.reasons())
    nodes = {node.id for node in control.GetStatus().nodes}
    wait_until(replicated.ready)
    replicated.master.client.set("mark", 1)
    wait_until(lambda: replicated.replica.client.get("mark"))

    # A frozen master is a harder case than a dead one, as no connection breaks.
    replicated.master.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: replicated.replica.client.info()["role"] == "master")
    wait_until(control.status)
    control.CreateGroup(group_id="after", bundles=[shape(far=1), shape(CPU=1)])
    control.CreateGroup(group_id="launched", bundles=[shape(CPU=1)] * 2, strategy="STRICT_SPREAD")
    wait_until(lambda: {group.state for group in control.GetStatus().groups} == {"CREATED"})
    status = control.GetStatus()
    assert len(status.groups) == 3
    assert nodes < {node.id for node in status.nodes if node.state == "ALIVE"}
    assert status.services[0].address == f"127.0.0.1:{replicated.replica.port}"
    assert "secret" not in str(status) + cluster.logs()
