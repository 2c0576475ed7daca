"""What a raylet outside this machine's state directory needs in order to join."""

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

_HEAD_PATIENCE_S = 30.0
_HEAD_POLL_S = 0.05
_PEM_FILES = {TLS_CA: "ca.pem", TLS_CERT: "cert.pem", TLS_KEY: "key.pem"}


class JoinConfig(NamedTuple):
    """Only `secrets` is secret. The raylet learns the Redis URL from the head, with the token."""

    address: str
    # By file name, for one folder on the instance, which may be read-only.
    secrets: dict[str, bytes]
    tls_name: str = ""

    def __repr__(self) -> str:
        return f"Invitation({self.address!r}, secrets named {sorted(self.secrets)})"

    def arguments(self, launch: LaunchRequest) -> list[str]:
        """For `python -m roost_raylet`."""
        return [f"--address={self.address}", f"--host={TOWARD_HEAD}", *launch.raylet_flags]

    def environment(self, folder: PurePosixPath) -> dict[str, str]:
        """For a raylet whose `secrets` are in this folder."""
        files = {s.variable: str(folder / f) for s, f in _PEM_FILES.items() if f in self.secrets}
        name = {TLS_NAME.variable: self.tls_name} if self.tls_name else {}
        return {STATE_DIR_VARIABLE: str(folder)} | files | name


async def invite(state_dir: StateDir) -> JoinConfig:
    try:
        address, secrets = (
            await _head_address(state_dir),
            {TOKEN.file: state_dir.require(TOKEN).encode()},
        )
        if (tls := Tls.current()) is None:
            return JoinConfig(address, secrets)
        key, cert = tls.key_and_cert()
        pems = {TLS_CA: tls.roots(), TLS_CERT: cert, TLS_KEY: key}
        secrets |= {_PEM_FILES[setting]: content for setting, content in pems.items()}
        return JoinConfig(address, secrets, tls.checked_name())
    except ClusterError as error:
        raise ProviderError(str(error)) from None


async def _head_address(state_dir: StateDir) -> str:
    """The head starts beside the autoscaler, and stores its address once it has joined."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_PATIENCE_S):
            while not state_dir.get(ADDRESS):
                await asyncio.sleep(_HEAD_POLL_S)
    return state_dir.require(ADDRESS)
