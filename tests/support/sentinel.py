"""Runs Redis with a test's own settings, alone or as a master and replica under Sentinel."""

import contextlib
import functools
import socket
import subprocess

import redis

from roost_supervisor.redis_server import find_program
from tests.support.waiting import wait_until

PASSWORD = "redis-secret/+@"
IN_URL = "redis-secret%2F+%40"
SENTINEL_PASSWORD = "sentinel-secret"
# A user with the least permissions that the manual says are enough.
ACL_USER = "user roost on >user-secret ~roost:* +@all -@dangerous"


@functools.cache
def has_tls():
    """True if this build of Redis has TLS. The `embedded` extra's build has none.

    With no certificate, a server of either build exits at once.
    """
    command = [find_program(), "--port", "0", "--tls-port", "1"]
    return "tls-cert-file" in subprocess.run(command, capture_output=True, text=True).stdout


class Server:
    """One Redis or sentinel process on loopback, as a context manager."""

    def __init__(self, folder, *settings, tls=None, sentinel=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        password = SENTINEL_PASSWORD if sentinel else PASSWORD
        lines = ["bind 127.0.0.1", f"requirepass {password}", *settings]
        if tls:
            lines += ["port 0", f"tls-port {self.port}", "tls-replication yes"]
            lines += [f"tls-cert-file {tls.cert}", f"tls-key-file {tls.key}"]
            lines.append(f"tls-ca-cert-file {tls.ca}")
        else:
            lines.append(f"port {self.port}")
        (folder := folder / str(self.port)).mkdir()
        (folder / "redis.conf").write_text("\n".join(lines) + "\n")
        command = [find_program(), folder / "redis.conf", *["--sentinel"] * sentinel]
        self.process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        secure = tls and {"ssl_ca_certs": tls.ca, "ssl_certfile": tls.cert, "ssl_keyfile": tls.key}
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, ssl=bool(tls), **(secure or {})
        )

    def __enter__(self):
        try:
            wait_until(self._listens, interval_s=0.01)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Replicated(contextlib.ExitStack):
    """A master, a replica and their sentinels, which are stopped on exit."""

    def start(self, folder, tls=None, sentinels=3):
        common = f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0", ACL_USER
        common += ("tls-auth-clients no",)
        self.master = self.enter_context(Server(folder, *common, tls=tls))
        follow = f"replicaof 127.0.0.1 {self.master.port}"
        self.replica = self.enter_context(Server(folder, *common, follow, tls=tls))
        wait_until(lambda: self.replica.client.info()["master_link_status"] == "up")
        settings = (
            "tls-auth-clients no",
            f"sentinel monitor main 127.0.0.1 {self.master.port} {sentinels // 2 + 1}",
            f"sentinel auth-pass main {PASSWORD}",
            "sentinel down-after-milliseconds main 1500",
            "sentinel failover-timeout main 3000",
        )
        self.sentinels = [
            self.enter_context(Server(folder, *settings, tls=tls, sentinel=True))
            for _ in range(sentinels)
        ]
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels)
        self.url = f"redis{'s' * bool(tls)}+sentinel://roost:user-secret@{hosts}/main"
        self.url += f"?sentinel_password={SENTINEL_PASSWORD}"
        self.url += f"&ssl_ca_certs={tls.ca}" if tls else ""
        return self

    def ready(self):
        """True once every sentinel knows the others, and a replica to promote."""
        return all(
            each.client.sentinel_master("main")["num-other-sentinels"] == len(self.sentinels) - 1
            and any(r["master-link-status"] == "ok" for r in each.client.sentinel_slaves("main"))
            for each in self.sentinels
        )
