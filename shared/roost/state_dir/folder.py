"""The state directory, and the settings by which a process finds its cluster.

Each setting is one small file in the directory, and most have an environment variable that
overrides the file.
"""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from roost.system.errors import ClusterError


@dataclass(frozen=True)
class Setting:
    """The names of one value: its environment variable ("" if it has none), and its file."""

    variable: str
    file: str


# The address of the head raylet, which relays the control plane.
ADDRESS = Setting("ROOST_ADDRESS", "address")
# Where launched nodes get Roost from the autoscaler.
KIT_ADDRESS = Setting("ROOST_KIT_ADDRESS", "kit-address")
TOKEN = Setting("ROOST_TOKEN", "token")
REDIS_URL = Setting("ROOST_REDIS_URL", "redis-url")
# Prefixes the cluster's Redis keys and tags its instances.
CLUSTER_ID = Setting("ROOST_CLUSTER_ID", "cluster-id")
# How far the log is known to have reached, which shows if Redis comes back with less.
LOG_MARK = Setting("", "log-mark")
# The command that ends a cluster whose services are run by something else, such as compose or Helm.
STOP_COMMAND = Setting("ROOST_STOP_COMMAND", "stop-command")
# The paths of three PEM files, and the name that every server's certificate must have.
TLS_CERT = Setting("ROOST_TLS_CERT", "tls-cert")
TLS_KEY = Setting("ROOST_TLS_KEY", "tls-key")
TLS_CA = Setting("ROOST_TLS_CA", "tls-ca")
TLS_NAME = Setting("ROOST_TLS_NAME", "tls-name")
TLS_SETTINGS = (TLS_CERT, TLS_KEY, TLS_CA, TLS_NAME)

LOOPBACK = "127.0.0.1"
# The folder whose files, named by their SHA-256, a node may fetch from the autoscaler.
FILES_FOLDER = "file-mounts"
STATE_DIR_VARIABLE = "ROOST_HOME"
DEFAULT_CLUSTER_ID = "default"


@dataclass(frozen=True)
class StateDir:
    """A state directory, which need not exist yet. Only its owner can read what is made in it."""

    path: Path

    @classmethod
    def current(cls) -> Self:
        """Return the one that ROOST_HOME names, or else the platform's default for this user."""
        if named := os.environ.get(STATE_DIR_VARIABLE):
            return cls(Path(named).expanduser().absolute())
        from platformdirs import user_state_path

        return cls(user_state_path("roost"))

    @property
    def spec_file(self) -> Path:
        """The serialised cluster spec that a GCS applies to an empty log."""
        return self.path / "spec.pb"

    @property
    def lock_file(self) -> Path:
        """The file that `roost up`, its supervisor and `roost down` lock while they run."""
        return self.path / "lock"

    @property
    def redis_socket(self) -> Path:
        """The unix socket by which this machine reaches a Redis whose port has TLS."""
        return self.path / "redis.sock"

    def is_supervised(self) -> bool:
        """True if its cluster is starting, running or stopping under a supervisor."""
        try:
            with self.lock_file.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def folder(self, name: str) -> Path:
        """Return a private folder inside the state directory, which is made if need be."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def stored(self, setting: Setting) -> str | None:
        """Return the value in the setting's file, whatever the environment says."""
        try:
            return (self.path / setting.file).read_text().strip() or None
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ClusterError(f"cannot read {error.filename}: {error.strerror}") from None

    def get(self, setting: Setting) -> str | None:
        """Return the value in the environment, or else the stored one."""
        return os.environ.get(setting.variable, "").strip() or self.stored(setting)

    def require(self, setting: Setting) -> str:
        """Return what `get` does, and raise if the setting has no value."""
        if (value := self.get(setting)) is None:
            raise ClusterError(
                f"{setting.variable} is not set, and there is no {self.path / setting.file}: "
                "set it, or start a cluster with `roost up`"
            )
        return value

    def store(self, setting: Setting, value: str) -> None:
        self.write(setting.file, value.encode())

    def forget(self, setting: Setting) -> None:
        (self.path / setting.file).unlink(missing_ok=True)

    def write(self, name: str, content: bytes) -> None:
        """Write a file with mode 0600, so that a reader sees all of it or none."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        target = self.path / name
        # The name is random, since containers that share the directory may have the same pid.
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
            draft.replace(target)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
