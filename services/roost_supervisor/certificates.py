"""Chooses the TLS settings of a cluster that `roost up` starts.

They are the user's, or those of a certificate that is generated here with `openssl`.
"""

import ipaddress
import shutil
import socket
import subprocess
from dataclasses import replace

from roost.local_cluster.stored_cluster import TLS_FOLDER
from roost.state_dir.folder import LOOPBACK, TLS_CERT, TLS_SETTINGS, StateDir
from roost.system.errors import TlsError

_VALID_DAYS = 3650
_NAME = "roost"
_OPENSSL_TIMEOUT_S = 30


def set_up_tls(state_dir: StateDir, generate: bool, host: str) -> None:
    """Store the TLS settings, if any, in the state directory, where services and commands look.

    A cluster that resumes keeps those that it had, unless the environment names others.
    """
    if not (generate or any(state_dir.get(setting) for setting in TLS_SETTINGS)):
        return
    # Imported late, as `ssl` would slow every other start.
    from roost.rpc.tls import Tls

    tls = Tls.of_environment() or Tls.of_state_dir(state_dir)
    if tls is None:
        cert, key = _generate(state_dir, host)
        tls = Tls(cert, cert, key)
    replace(tls, name=tls.checked_name()).store(state_dir)


def _generate(state_dir: StateDir, host: str) -> tuple[str, str]:
    """Write a self-signed certificate, which is also the CA, and its key. Return their paths."""
    if (openssl := shutil.which("openssl")) is None:
        raise TlsError(f"--tls needs `openssl` on PATH, or a certificate in {TLS_CERT.variable}")
    names = dict.fromkeys((_NAME, "localhost", LOOPBACK, "::1", socket.gethostname(), host))
    config = (
        "[req]\nprompt=no\ndistinguished_name=subject\nx509_extensions=leaf\n"
        f"[subject]\nCN={_NAME}\n"
        "[leaf]\nbasicConstraints=critical,CA:FALSE\nextendedKeyUsage=serverAuth\n"
        f"subjectAltName={','.join(map(_alternative_name, names))}\n"
    )
    folder = state_dir.folder(TLS_FOLDER)
    state_dir.write(f"{TLS_FOLDER}/roost.cnf", config.encode())
    # The file is made private before openssl fills it, so that others can never read the key.
    state_dir.write(f"{TLS_FOLDER}/roost.key", b"")
    command = (
        f"req -x509 -config roost.cnf -days {_VALID_DAYS} -nodes -keyout roost.key -out roost.crt "
        "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -pkeyopt ec_param_enc:named_curve"
    )
    done = subprocess.run(
        [openssl, *command.split()],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_OPENSSL_TIMEOUT_S,
    )
    if done.returncode:
        raise TlsError(f"openssl could not make a certificate: {' '.join(done.stderr.split())}")
    return str(folder / "roost.crt"), str(folder / "roost.key")


def _alternative_name(host: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"
