"""Collects what a raylet needs to join the cluster when it cannot read this state directory.

The providers of containers and machines give this to each instance. It is read from the state
directory and the TLS files, and includes the cluster's token. A cloud machine gets a ticket in
place of the secrets, since many can read its user data.
"""

import asyncio
import contextlib
from pathlib import PurePosixPath
from typing import NamedTuple

from roost.kit.bootstrap import sign
from roost.net.addresses import TOWARD_HEAD
from roost.rpc.tls import Tls, certificates_in
from roost.state_dir.folder import (
    ADDRESS,
    KIT_ADDRESS,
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
    kit_address: str = ""

    def __repr__(self) -> str:
        return f"JoinConfig({self.address!r}, secrets named {sorted(self.secrets)})"

    def arguments(self, launch: LaunchRequest) -> list[str]:
        """Return the arguments of `python -m roost_raylet` for one instance."""
        return [f"--address={self.address}", f"--host={TOWARD_HEAD}", *launch.raylet_flags]

    def environment(self, folder: PurePosixPath) -> dict[str, str]:
        """Return the environment variables of a raylet whose `secrets` are in this folder."""
        variables = {STATE_DIR_VARIABLE: str(folder), KIT_ADDRESS.variable: self.kit_address}
        for setting, file in _PEM_FILES.items():
            if file in self.secrets:
                variables[setting.variable] = str(folder / file)
        if self.tls_name:
            variables[TLS_NAME.variable] = self.tls_name
        return variables

    def ticket_environment(self, launch: LaunchRequest) -> dict[str, str]:
        """Return the variables with which one machine's bootstrap gets the `secrets`, once."""
        token, id = self.secrets[TOKEN.file].decode(), launch.instance_id
        ticket = f"{id}:{ticket_key(token, id, launch.launched_ms)}"
        variables = {KIT_ADDRESS.variable: self.kit_address, "ROOST_TICKET": ticket}
        if roots := certificates_in(self.secrets.get(_PEM_FILES[TLS_CA], b"")):
            variables["ROOST_TICKET_CA"] = roots.decode()
            variables[TLS_NAME.variable] = self.tls_name
        return variables


def ticket_key(token: str, instance_id: str, launched_ms: int) -> str:
    """Return the secret part of a launch's ticket, which does not give the token away."""
    return sign(token, f"ticket {instance_id} {launched_ms}".encode())


async def load_join_config(state_dir: StateDir) -> JoinConfig:
    """Read the join config from the state directory, waiting for the head's address if need be."""
    try:
        address = await _head_address(state_dir)
        secrets = {TOKEN.file: state_dir.require(TOKEN).encode()}
        kit_address = state_dir.get(KIT_ADDRESS) or ""
        if (tls := Tls.current()) is None:
            return JoinConfig(address, secrets, kit_address=kit_address)
        key, cert = tls.key_and_cert()
        pems = {TLS_CA: tls.roots(), TLS_CERT: cert, TLS_KEY: key}
        secrets |= {_PEM_FILES[setting]: content for setting, content in pems.items()}
        return JoinConfig(address, secrets, tls.checked_name(), kit_address)
    except ClusterError as error:
        raise ProviderError(str(error)) from None


async def _head_address(state_dir: StateDir) -> str:
    """Wait for the head, which starts with the autoscaler, to join and store its address."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_TIMEOUT_S):
            while not state_dir.get(ADDRESS):
                await asyncio.sleep(_HEAD_POLL_S)
    return state_dir.require(ADDRESS)
