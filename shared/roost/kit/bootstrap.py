"""The program by which a node gets its secrets and its kit from the autoscaler.

It runs before Roost is there, on Python 3.6 or later, so it uses only the standard library. Its
text travels in user data and pod specs, so it stays short. Its commands are:

- `redeem FOLDER` exchanges ROOST_TICKET for the cluster's secrets, and writes them there.
- `fetch SHA256 FILE` downloads one file.
- `start FOLDER MODULE ARGUMENT...` unpacks a kit there, and becomes that module.

Requests and replies are signed with the ticket or the token, so neither is sent, and a stranger at
the autoscaler's address cannot give a node code to run, even without TLS.
"""

import base64
import contextlib
import hashlib
import hmac
import http.client
import io
import json
import os
import platform
import shutil
import signal
import site
import socket
import sys
import tempfile
import time
import zipfile
from typing import Any

SIGNATURE_HEADER = "roost-signature"
CONTAINER_FOLDER = "/opt/roost-kit"
_MAX_WAIT_S = 900
_TIMEOUT_S = 30


class KitFailure(Exception):
    """Why a node cannot start. `code` is the name of a cause's code."""

    def __init__(self, code: str, details: str) -> None:
        self.code, self.details = code, details


def sign(key: str, message: bytes) -> str:
    return hmac.new(key.encode(), message, "sha256").hexdigest()


def _send(path: str, body: bytes, signature: str) -> http.client.HTTPResponse:
    """Send one request to the autoscaler, with TLS if the cluster has it."""
    host, _, port = os.environ["ROOST_KIT_ADDRESS"].rpartition(":")
    host = host.strip("[]")
    link = socket.create_connection((host, int(port)), _TIMEOUT_S)
    ca_file, ca_text = os.getenv("ROOST_TLS_CA"), os.getenv("ROOST_TICKET_CA")
    if ca_file or ca_text:
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(ca_file, cadata=ca_text)
        link = context.wrap_socket(link, server_hostname=os.getenv("ROOST_TLS_NAME") or host)
    connection = http.client.HTTPConnection(host, int(port))
    connection.sock = link
    connection.request("POST", path, body, {SIGNATURE_HEADER: signature, "connection": "close"})
    return connection.getresponse()


def _ask(key: str, path: str, question: object, file: Any, sha256: str = "") -> None:
    """Write the answer to the file, once it has this hash or else the autoscaler's signature.

    This tries again while the autoscaler is busy, and for a shorter time while it is away.
    """
    body = json.dumps(question).encode()
    signature = sign(key, path.encode() + body)
    patience_s = float(os.getenv("ROOST_KIT_PATIENCE_S") or 120)
    began_s = heard_s = time.monotonic()
    while True:
        try:
            with _send(path, body, signature) as reply:
                if 400 <= reply.status < 500:
                    raise KitFailure(reply.getheader("roost-code", "KIT_FAILED"), _text(reply))
                if reply.status == 503:
                    heard_s = time.monotonic()
                if reply.status != 200:
                    raise OSError(_text(reply))
                digest = _copy(reply, file)
                signed = sign(key, (signature + digest).encode())
                if digest == sha256 if sha256 else signed == reply.getheader(SIGNATURE_HEADER):
                    return
                raise OSError("its answer is cut short, or is not from this cluster")
        except (OSError, http.client.HTTPException) as error:
            if time.monotonic() >= min(heard_s + patience_s, began_s + _MAX_WAIT_S):
                address = os.environ["ROOST_KIT_ADDRESS"]
                fix = "Check `roost up --host`, and that nodes can reach that port"
                problem = f"no usable answer from the autoscaler at {address}: {error}. {fix}"
                raise KitFailure("KIT_FAILED", problem) from None
        time.sleep(1)


def _text(reply: http.client.HTTPResponse) -> str:
    return reply.read(1000).decode(errors="replace")


def _copy(reply: http.client.HTTPResponse, file: Any) -> str:
    """Replace the file's content with the reply, and return its hash."""
    digest = hashlib.sha256()
    file.seek(0)
    file.truncate()
    for chunk in iter(lambda: reply.read(2**20), b""):
        digest.update(chunk)
        try:
            file.write(chunk)
        except OSError as error:
            raise KitFailure("KIT_FAILED", f"it cannot store a file: {error}") from None
    return digest.hexdigest()


def _ask_json(key: str, path: str, question: object) -> Any:
    answer = io.BytesIO()
    _ask(key, path, question, answer)
    return json.loads(answer.getvalue())


def _token() -> str:
    if os.getenv("ROOST_TOKEN", "").strip():
        return os.environ["ROOST_TOKEN"].strip()
    with open(os.path.join(os.environ["ROOST_HOME"], "token")) as file:
        return file.read().strip()


def redeem(folder: str) -> None:
    """Write the secrets. Each try has the same claim, so a lost reply does not lose the ticket."""
    instance_id, _, key = os.environ["ROOST_TICKET"].rpartition(":")
    secrets = _ask_json(key, "/ticket", {"instance_id": instance_id, "claim": os.urandom(16).hex()})
    os.umask(0o077)
    os.makedirs(folder, exist_ok=True)
    for name, content in secrets.items():
        with open(os.path.join(folder, name), "wb") as file:
            file.write(base64.b64decode(content))


def fetch(sha256: str, path: str) -> None:
    with open(path, "wb") as file:
        _ask(_token(), "/file", sha256, file, sha256)


def start(folder: str, *words: str) -> None:
    """Unpack a kit in place of any that a restarted container still has, and run a module."""
    kit = os.path.abspath(os.path.join(folder, "kit"))
    node = {
        "python": platform.python_version(),
        "abi": sys.implementation.name + sys.abiflags,
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1] if platform.libc_ver()[0] == "glibc" else "",
        "head": "--head" in words,
    }
    manifest = _ask_json(_token(), "/kit", node)
    shutil.rmtree(kit, ignore_errors=True)
    os.makedirs(kit)
    for sha256, place in manifest["archives"].items():
        with tempfile.TemporaryFile(dir=kit) as file:
            _ask(_token(), "/file", sha256, file, sha256)
            _unpack(zipfile.ZipFile(file), os.path.join(kit, place))
    for name, text in ("python-path", sys.executable), ("kit.json", json.dumps(manifest)):
        with open(os.path.join(kit, name), "w") as record:
            print(text, file=record)
    if folder == CONTAINER_FOLDER:
        _add_to_site(kit + "/path")
    os.execv(kit + "/run", [kit + "/run", *words])


def _unpack(archive: zipfile.ZipFile, folder: str) -> None:
    """Unpack a wheel as an installer would, with its programs in `bin`."""
    for entry in archive.infolist():
        _, is_program, name = entry.filename.partition(".data/scripts/")
        if is_program:
            entry.filename = "bin/" + name
        path = archive.extract(entry, folder)
        if is_program or entry.external_attr >> 16 & 0o100:
            os.chmod(path, 0o755)


def _add_to_site(path: str) -> None:
    """Let `kubectl exec` and `docker exec`, which inherit no variables, import Roost too."""
    line = f"import os, sys; os.path.isdir({path!r}) and sys.path.insert(0, {path!r})"
    for folder in [*filter(os.path.isdir, site.getsitepackages()), site.getusersitepackages()]:
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, "roost-kit.pth"), "w") as file:
                print(line, file=file)
            return


def main() -> None:
    # The first process of a container ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        try:
            globals()[sys.argv[1]](*sys.argv[2:])
        except (OSError, ImportError) as error:
            raise KitFailure("KIT_FAILED", str(error)) from None
    except KitFailure as failure:
        sys.exit(f"error: the node cannot get Roost ({failure.code}): {failure.details}")


if __name__ == "__main__":
    main()
