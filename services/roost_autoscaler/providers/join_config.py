"""Collects what a raylet needs to join the cluster when it cannot read this state directory.

The Docker, Kubernetes and EC2 providers give this to each instance. It is read from the state
directory and the TLS files, and includes the cluster's token.
"""

import asyncio
import contextlib
from pathlib import PurePosixPath
from typing import NamedTuple

from roost.net.addresses import TOWARD_HEAD
from roost.rpc.tls import Tls
from roost.state_dir.folder import (
    ADDRESS,
    STATE_DIR_VARIABLE,
    TLS_CA,
    TLS_CERT,
    TLS_KEY,
    TLS_NAME,
    TOKEN,
    StateDir,
)
from roost.system.errors import ClusterError
from roost_autoscaler.providers.interface import LaunchRequest, ProviderError

_HEAD_TIMEOUT_S = 30.0
_HEAD_POLL_S = 0.05
_PEM_FILES = {TLS_CA: "ca.pem", TLS_CERT: "cert.pem", TLS_KEY: "key.pem"}


class JoinConfig(NamedTuple):
    """The head's address and the cluster's credentials. Only `secrets` must be kept secret.

    There is no Redis URL here: the raylet learns it from the head, with the token.
    """

    address: str
    # The content of each secret file, by name. They go in one folder, which may be read-only.
    secrets: dict[str, bytes]
    tls_name: str = ""

    def __repr__(self) -> str:
        return f"JoinConfig({self.address!r}, secrets named {sorted(self.secrets)})"

    def arguments(self, launch: LaunchRequest) -> list[str]:
        """Return the arguments of `python -m roost_raylet` for one instance."""
        return [f"--address={self.address}", f"--host={TOWARD_HEAD}", *launch.raylet_flags]

    def environment(self, folder: PurePosixPath) -> dict[str, str]:
        """Return the environment variables of a raylet whose `secrets` are in this folder."""
        variables = {STATE_DIR_VARIABLE: str(folder)}
        for setting, file in _PEM_FILES.items():
            if file in self.secrets:
                variables[setting.variable] = str(folder / file)
        if self.tls_name:
            variables[TLS_NAME.variable] = self.tls_name
        return variables


async def load_join_config(state_dir: StateDir) -> JoinConfig:
    """Read the join config from the state directory, waiting for the head's address if need be."""
    try:
        address = await _head_address(state_dir)
        secrets = {TOKEN.file: state_dir.require(TOKEN).encode()}
        if (tls := Tls.current()) is None:
            return JoinConfig(address, secrets)
        key, cert = tls.key_and_cert()
        pems = {TLS_CA: tls.roots(), TLS_CERT: cert, TLS_KEY: key}
        secrets |= {_PEM_FILES[setting]: content for setting, content in pems.items()}
        return JoinConfig(address, secrets, tls.checked_name())
    except ClusterError as error:
        raise ProviderError(str(error)) from None


async def _head_address(state_dir: StateDir) -> str:
    """Wait for the head, which starts with the autoscaler, to join and store its address."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_TIMEOUT_S):
            while not state_dir.get(ADDRESS):
                await asyncio.sleep(_HEAD_POLL_S)
    return state_dir.require(ADDRESS)
