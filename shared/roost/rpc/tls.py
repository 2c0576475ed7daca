"""Reads a process's TLS settings and files, and diagnoses faults that gRPC reports only as
"failed".

Nodes' addresses change, so a server's certificate is not checked against its hostname: all servers
of a cluster share one name.
"""

import contextlib
import os
import re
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
_WRONG_NAME_CODES = (62, 64)
# TLS 1.2 takes two round trips.
_HANDSHAKE_ROUNDS = 4
_MAX_HANDSHAKE_READS = 64
_READ_BYTES = 2**16
_CLOSE_TIMEOUT_S = 0.5


@dataclass(frozen=True)
class Tls:
    """The absolute paths of a process's TLS files, and the name that servers must have.

    A client needs only the CA. With no name and no certificate, it checks the hostname that it
    dials.
    """

    ca: str
    cert: str = ""
    key: str = ""
    name: str = ""

    @classmethod
    def current(cls) -> Self | None:
        """Return the environment's settings if it names a file, else the state directory's.

        The two are never mixed.
        """
        if cls.is_in_environment():
            return cls.of_environment()
        state_dir = StateDir.current()
        return cls._from_settings(
            lambda setting: _from_environment(setting) or state_dir.stored(setting)
        )

    @staticmethod
    def is_in_environment() -> bool:
        return any(_from_environment(setting) for setting in (TLS_CERT, TLS_KEY, TLS_CA))

    @classmethod
    def of_environment(cls) -> Self | None:
        return cls._from_settings(_from_environment)

    @classmethod
    def of_state_dir(cls, state_dir: StateDir) -> Self | None:
        return cls._from_settings(state_dir.stored)

    @classmethod
    def _from_settings(cls, get: Callable[[Setting], str | None]) -> Self | None:
        found = {setting: value for setting in TLS_SETTINGS if (value := get(setting))}
        if not found:
            return None
        if TLS_CA not in found:
            raise TlsError(f"{next(iter(found)).variable} is set, so set {TLS_CA.variable} too")
        ca, cert, key = (_absolute(found.get(s, "")) for s in (TLS_CA, TLS_CERT, TLS_KEY))
        return cls(ca, cert, key, found.get(TLS_NAME, ""))

    def store(self, state_dir: StateDir) -> None:
        """Write these settings to a state directory."""
        values = self.cert, self.key, self.ca, self.name
        for setting, value in zip(TLS_SETTINGS, values, strict=True):
            state_dir.store(setting, value)

    def roots(self) -> bytes:
        """Return the content of the CA's file, once it is known to hold a certificate."""
        self.client_context()
        return _read_file(TLS_CA, self.ca)

    def key_and_cert(self) -> tuple[bytes, bytes]:
        return _read_file(TLS_KEY, self.key), _read_file(TLS_CERT, self.cert)

    def checked_name(self) -> str:
        """Check this process's certificate as a peer would, and return the servers' name.

        The name defaults to the certificate's first one. Raises `TlsError` if the check fails.
        """
        paths = {TLS_CERT.variable: self.cert, TLS_KEY.variable: self.key}
        if missing := " and ".join(variable for variable, path in paths.items() if not path):
            raise TlsError(f"{TLS_CA.variable} is set, so a service needs {missing}")
        server, cert_setting = self.server_context(), f"{TLS_CERT.variable} ({self.cert})"
        try:
            certificate = _handshake_in_memory(self.client_context(self.name), server, self.name)
        except ssl.SSLCertVerificationError as error:
            raise TlsError(f"{cert_setting} {self._why_untrusted(error, self.name)}") from None
        except (ssl.SSLError, ValueError) as error:
            raise TlsError(f"{cert_setting} cannot be used: {error}") from None
        if not (name := self.name or _first_name(certificate)):
            raise TlsError(f"{cert_setting} has no name: give it a subjectAltName")
        return name

    def server_name(self) -> str:
        """Return the name that a client expects of every server, or "" if it is not known."""
        return self.name or (self.checked_name() if self.cert and self.key else "")

    def client_context(self, name: str = "") -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = bool(name)
        try:
            context.load_verify_locations(
                cadata=_read_file(TLS_CA, self.ca).decode("ascii", "ignore")
            )
        except (ssl.SSLError, ValueError):
            raise TlsError(f"{TLS_CA.variable} ({self.ca}) holds no PEM certificate") from None
        return context

    def server_context(self) -> ssl.SSLContext:
        """Load the key and certificate, or raise a `TlsError` that says which is wrong."""
        key, cert = self.key_and_cert()
        key_setting = f"{TLS_KEY.variable} ({self.key})"
        if b"CERTIFICATE-----" not in cert:
            raise TlsError(f"{TLS_CERT.variable} ({self.cert}) holds no PEM certificate")
        if b"PRIVATE KEY-----" not in key or b"ENCRYPTED" in key:
            raise TlsError(f"{key_setting} holds no PEM private key without a passphrase")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            problem = f"{key_setting} is not the key of {TLS_CERT.variable} ({self.cert})"
            raise TlsError(f"{problem}, or one is damaged ({error.reason or 'PEM'})") from None
        return context

    def _why_untrusted(self, error: ssl.SSLCertVerificationError, name: str) -> str:
        if error.verify_code in _WRONG_NAME_CODES:
            return f"is not valid for the name {name}: set {TLS_NAME.variable} to one that it has"
        return f"is not trusted under {TLS_CA.variable} ({self.ca}): {error.verify_message}"

    def mismatch(self, address: str) -> TlsError | None:
        """Try a handshake with a server, and return the fault if it is one of TLS."""
        name = self.server_name() or address.rpartition(":")[0].strip("[]")
        try:
            _probe(address, self.client_context(name), name)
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
    """Return why a connection failed, if one more handshake shows TLS to be at fault. It blocks."""
    if tls:
        return tls.mismatch(address)
    try:
        _probe(address, _trusting_anyone(), "")
    except (OSError, ValueError):
        return None
    return TlsError(f"the cluster at {address} uses TLS: set {TLS_CA.variable} to its CA's file")


def presented_certificate(address: str, timeout_s: float) -> tuple[bytes, str]:
    """Return the PEM certificate that a server presents, and a name in it. Nothing vouches for it.

    The standard library parses only a certificate that it trusts, which takes a second handshake.
    """
    context = _trusting_anyone()
    pem = ssl.DER_cert_to_PEM_cert(_probe(address, context, "", timeout_s)[0])
    context.load_verify_locations(cadata=pem)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return pem.encode(), _first_name(_probe(address, context, "", timeout_s)[1])


def certificates_in(pem: bytes) -> bytes:
    """Return only the certificates in a PEM file's content, which may hold a key too."""
    found = re.findall(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", pem)
    return b"\n".join(found)


def _first_name(certificate: Any) -> str:
    """Return a name for which a parsed certificate is valid, or "" if it has none."""
    alternatives = certificate.get("subjectAltName", ())
    names = [name for kind, name in alternatives if kind in ("DNS", "IP Address")]
    for part in certificate["subject"]:
        names += [name for kind, name in part if kind == "commonName"]
    return str(names[0]).replace("*", "roost") if names else ""


def _trusting_anyone() -> ssl.SSLContext:
    """Return the context for a connection on which nothing is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _probe(
    address: str, context: ssl.SSLContext, name: str, timeout_s: float = _PROBE_TIMEOUT_S
) -> tuple[bytes, Any]:
    """Complete a TLS handshake, and return the server's certificate: as DER, and parsed."""
    host, _, port = address.rpartition(":")
    context.set_alpn_protocols(["h2"])
    received, unsent = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(received, unsent, server_hostname=name or None)
    with socket.create_connection((host.strip("[]"), int(port)), timeout_s) as connection:
        try:
            for _ in range(_MAX_HANDSHAKE_READS):
                with contextlib.suppress(ssl.SSLWantReadError):
                    client.do_handshake()
                    connection.sendall(unsent.read())
                    return client.getpeercert(binary_form=True) or b"", client.getpeercert()
                connection.sendall(unsent.read())
                if not (data := connection.recv(_READ_BYTES)):
                    break
                received.write(data)
            raise ConnectionError("the TLS handshake did not end")
        finally:
            _close_without_reset(connection)


def _close_without_reset(connection: socket.socket) -> None:
    """Let the server close first, with nothing unread, as a reset ends `kubectl port-forward`.

    That is also why a probe does its own reading and writing, and sends no alert when it fails.
    """
    with contextlib.suppress(OSError):
        connection.settimeout(_CLOSE_TIMEOUT_S)
        connection.shutdown(socket.SHUT_WR)
        for _ in range(_MAX_HANDSHAKE_READS):
            if not connection.recv(_READ_BYTES):
                return


def _handshake_in_memory(client: ssl.SSLContext, server: ssl.SSLContext, name: str) -> Any:
    """Run a handshake between two contexts, and return the server's certificate.

    The standard library has no other way to parse a certificate.
    """
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client_end = client.wrap_bio(to_client, to_server, server_hostname=name or None)
    server_end = server.wrap_bio(to_server, to_client, server_side=True)
    for _ in range(_HANDSHAKE_ROUNDS):
        for end in (client_end, server_end):
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    return client_end.getpeercert()


def _from_environment(setting: Setting) -> str:
    return os.environ.get(setting.variable, "").strip()


def _absolute(path: str) -> str:
    if "-----BEGIN" in path:
        raise TlsError("a ROOST_TLS variable holds the content of a file: give the file's path")
    return os.path.abspath(os.path.expanduser(path)) if path else ""


def _read_file(setting: Setting, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise TlsError(f"cannot read {setting.variable} ({path}): {error.strerror}") from None
