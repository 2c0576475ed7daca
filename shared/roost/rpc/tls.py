"""A process's TLS settings, and what is wrong with them. gRPC itself would say only "failed".

Nodes' addresses change, so servers are not known by host: all of a cluster's share one name.
"""

import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from roost.state_dir.folder import (
    TLS_CA,
    TLS_CERT,
    TLS_KEY,
    TLS_NAME,
    TLS_SETTINGS,
    Setting,
    StateDir,
)
from roost.system.errors import TlsError

_MAX_FILE_BYTES = 2**20
_PROBE_TIMEOUT_S = 2.0
# OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_WRONG_NAME = (62, 64)
# TLS 1.2 takes two round trips.
_HANDSHAKE_ROUNDS = 4


@dataclass(frozen=True)
class Tls:
    """Paths are absolute. A client needs only the CA; with no name, it checks the host it dials."""

    ca: str
    cert: str = ""
    key: str = ""
    name: str = ""

    @classmethod
    def current(cls) -> Self | None:
        """Return the environment's settings if it names a file, else the state directory's.

        The two are never mixed.
        """
        if any(_variable(setting) for setting in (TLS_CERT, TLS_KEY, TLS_CA)):
            return cls.of_environment()
        state_dir = StateDir.current()
        return cls._of(lambda setting: _variable(setting) or state_dir.stored(setting))

    @classmethod
    def of_environment(cls) -> Self | None:
        return cls._of(_variable)

    @classmethod
    def of_state_dir(cls, state_dir: StateDir) -> Self | None:
        return cls._of(state_dir.stored)

    @classmethod
    def _of(cls, get: Callable[[Setting], str | None]) -> Self | None:
        found = {setting: value for setting in TLS_SETTINGS if (value := get(setting))}
        if not found:
            return None
        if TLS_CA not in found:
            raise TlsError(f"{next(iter(found)).variable} is set, so set {TLS_CA.variable} too")
        ca, cert, key = (_absolute(found.get(s, "")) for s in (TLS_CA, TLS_CERT, TLS_KEY))
        return cls(ca, cert, key, found.get(TLS_NAME, ""))

    def store(self, state_dir: StateDir) -> None:
        values = self.cert, self.key, self.ca, self.name
        for setting, value in zip(TLS_SETTINGS, values, strict=True):
            state_dir.store(setting, value)

    def roots(self) -> bytes:
        self._client_context()
        return _read(TLS_CA, self.ca)

    def key_and_cert(self) -> tuple[bytes, bytes]:
        return _read(TLS_KEY, self.key), _read(TLS_CERT, self.cert)

    def checked_name(self) -> str:
        """Shake hands with itself, as a peer would. The name defaults to its own first one."""
        paths = {TLS_CERT.variable: self.cert, TLS_KEY.variable: self.key}
        if missing := " and ".join(variable for variable, path in paths.items() if not path):
            raise TlsError(f"{TLS_CA.variable} is set, so a service needs {missing}")
        server, place = self._server_context(), f"{TLS_CERT.variable} ({self.cert})"
        try:
            certificate = _shake_hands(self._client_context(self.name), server, self.name)
        except ssl.SSLCertVerificationError as error:
            raise TlsError(f"{place} {self._why_untrusted(error, self.name)}") from None
        except (ssl.SSLError, ValueError) as error:
            raise TlsError(f"{place} cannot be used: {error}") from None
        alternatives = certificate.get("subjectAltName", ())
        names = [name for kind, name in alternatives if kind in ("DNS", "IP Address")]
        names += [name for part in certificate["subject"] for k, name in part if k == "commonName"]
        if not (self.name or names):
            raise TlsError(f"{place} has no name: give it a subjectAltName")
        return self.name or str(names[0]).replace("*", "roost")

    def server_name(self) -> str:
        """What a client expects of every server."""
        return self.name or (self.checked_name() if self.cert and self.key else "")

    def _client_context(self, name: str = "") -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = bool(name)
        try:
            context.load_verify_locations(cadata=_read(TLS_CA, self.ca).decode("ascii", "ignore"))
        except (ssl.SSLError, ValueError):
            raise TlsError(f"{TLS_CA.variable} ({self.ca}) holds no PEM certificate") from None
        return context

    def _server_context(self) -> ssl.SSLContext:
        key, cert = self.key_and_cert()
        key_place = f"{TLS_KEY.variable} ({self.key})"
        if b"CERTIFICATE-----" not in cert:
            raise TlsError(f"{TLS_CERT.variable} ({self.cert}) holds no PEM certificate")
        if b"PRIVATE KEY-----" not in key or b"ENCRYPTED" in key:
            raise TlsError(f"{key_place} holds no PEM private key without a passphrase")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            problem = f"{key_place} is not the key of {TLS_CERT.variable} ({self.cert})"
            raise TlsError(f"{problem}, or one is damaged ({error.reason or 'PEM'})") from None
        return context

    def _why_untrusted(self, error: ssl.SSLCertVerificationError, name: str) -> str:
        if error.verify_code in _WRONG_NAME:
            return f"is not valid for the name {name}: set {TLS_NAME.variable} to one that it has"
        return f"is not trusted under {TLS_CA.variable} ({self.ca}): {error.verify_message}"

    def mismatch(self, address: str) -> TlsError | None:
        name = self.server_name() or address.rpartition(":")[0].strip("[]")
        try:
            _probe(address, self._client_context(name), name)
        except ssl.SSLCertVerificationError as error:
            return TlsError(f"the certificate at {address} {self._why_untrusted(error, name)}")
        except (OSError, ValueError) as error:
            if getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return TlsError(
                    f"the cluster at {address} does not use TLS: unset {TLS_CA.variable} and the "
                    "other ROOST_TLS variables, or choose a ROOST_HOME that holds no TLS cluster"
                )
        return None


def mismatch(address: str, tls: Tls | None) -> TlsError | None:
    """Why a connection failed, if one more handshake proves TLS to be the cause. It blocks."""
    if tls:
        return tls.mismatch(address)
    # Nothing is sent on this connection, so it need not be trusted.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        _probe(address, context, "")
    except (OSError, ValueError):
        return None
    return TlsError(f"the cluster at {address} uses TLS: set {TLS_CA.variable} to its CA's file")


def _probe(address: str, context: ssl.SSLContext, name: str) -> None:
    host, _, port = address.rpartition(":")
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((host.strip("[]"), int(port)), _PROBE_TIMEOUT_S) as connection:
        context.wrap_socket(connection, server_hostname=name or None).close()


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext, name: str) -> Any:
    """In memory. Gives the server's certificate, which the standard library parses no other way."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    near = client.wrap_bio(down, up, server_hostname=name or None)
    for end in (near, server.wrap_bio(up, down, server_side=True)) * _HANDSHAKE_ROUNDS:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return near.getpeercert()


def _variable(setting: Setting) -> str:
    return os.environ.get(setting.variable, "").strip()


def _absolute(path: str) -> str:
    if "-----BEGIN" in path:
        raise TlsError("a ROOST_TLS variable holds the content of a file: give the file's path")
    return path and os.path.abspath(os.path.expanduser(path))


def _read(setting: Setting, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise TlsError(f"cannot read {setting.variable} ({path}): {error.strerror}") from None
