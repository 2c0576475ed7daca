"""Finds the certificate of a cluster that is starting, or generates one.

The supervisor and compose's set-up step call this once `encryption` has chosen TLS.
"""

import ipaddress
import os
import re
import socket
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote, urlencode

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from roost.local_cluster.stored_cluster import TLS_FOLDER, flush
from roost.rpc.tls import Tls
from roost.state_dir.folder import LOOPBACK, StateDir

_NAME = "roost"
# A node's clock may be behind this machine's.
_VALID_FROM = datetime(2000, 1, 1, tzinfo=UTC)
_VALID_FOR = timedelta(days=3650)


def find_or_generate(state_dir: StateDir, host: str) -> Tls:
    """Return checked TLS settings: the environment's, those of an earlier start, or new ones."""
    tls = Tls.of_environment() or Tls.of_state_dir(state_dir) or _generate(state_dir, host)
    named = replace(tls, name=tls.checked_name())
    named.checked_name()  # Raises if a name that was taken from a wildcard does not match it.
    return named


def redis_settings(port: int, cert: str, key: str, unix_socket: Path | None) -> list[str]:
    """Return the lines of Redis' configuration that give its port TLS, and it a unix socket."""
    files = f"tls-cert-file {_quoted(cert)}", f"tls-key-file {_quoted(key)}"
    local = [f"unixsocket {_quoted(str(unix_socket))}", "unixsocketperm 700"] if unix_socket else []
    return ["port 0", f"tls-port {port}", *files, "tls-auth-clients no", *local]


def with_tls(redis_url: str, tls: Tls) -> str:
    """Return the URL of a `redis://` server once it has the cluster's certificate."""
    options = {"ssl_ca_certs": tls.ca, "ssl_server_name": tls.name}
    query = urlencode(options, safe="/", quote_via=quote)
    return f"rediss{redis_url.removeprefix('redis')}?{query}"


def _quoted(path: str) -> str:
    """Return a path as a string of Redis' configuration."""
    escaped = re.sub(rb"[^\w/.-]", lambda byte: b"\\x%02x" % ord(byte[0]), os.fsencode(path))
    return f'"{escaped.decode()}"'


def _generate(state_dir: StateDir, host: str) -> Tls:
    """Write a self-signed certificate, which is also the CA, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME)])
    names = dict.fromkeys((_NAME, "localhost", LOOPBACK, "::1", socket.gethostname(), host))
    alternatives = [_alternative_name(name) for name in names if name.isascii()]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(datetime.now(UTC) + _VALID_FOR)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        .sign(key, hashes.SHA256())
    )
    folder = StateDir(state_dir.folder(TLS_FOLDER))
    folder.write("roost.key", key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    folder.write("roost.crt", certificate.public_bytes(Encoding.PEM))
    # A cluster whose key is lost in a power cut could not resume.
    flush(folder)
    cert = str(folder.path / "roost.crt")
    return Tls(cert, cert, str(folder.path / "roost.key"))


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
