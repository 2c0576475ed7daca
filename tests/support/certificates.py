"""Makes a CA and TLS certificates with `openssl` while the tests run, as a user would."""

import subprocess
from pathlib import Path
from typing import NamedTuple

_NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"


class Issued(NamedTuple):
    """The files of one certificate. `env` gives them as Roost's TLS variables."""

    cert: Path
    key: Path
    ca: Path

    @property
    def env(self):
        return {f"ROOST_TLS_{name.upper()}": str(path) for name, path in self._asdict().items()}


class Authority:
    """A self-signed CA that keeps its files, and those that it issues, in one folder."""

    def __init__(self, folder):
        self._folder, self.ca = folder, folder / "ca.crt"
        self._openssl(f"req -x509 {_NEW_KEY} -subj /CN={folder.name} -keyout ca.key -out ca.crt")

    def issue(self, name, names="DNS:localhost,IP:127.0.0.1", days=1):
        (self._folder / f"{name}.ext").write_text(f"subjectAltName={names}\n")
        self._openssl(f"req {_NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.csr")
        self._openssl(
            f"x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -days {days} "
            f"-extfile {name}.ext -out {name}.crt"
        )
        return Issued(self._folder / f"{name}.crt", self._folder / f"{name}.key", self.ca)

    def _openssl(self, words):
        command = ["openssl", *words.split()]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)
