"""Finds the link that signs in to a cluster's dashboard, for `roost dashboard --link` and `up`."""

import time
from typing import TYPE_CHECKING

from roost.local_cluster import process_records, services
from roost.net.addresses import checked_url
from roost.state_dir.dashboard_key import (
    DASHBOARD_PROBLEM,
    DASHBOARD_URL,
    ray_settings,
    read_only_key,
    sign_in_link,
)
from roost.state_dir.folder import ADDRESS, TOKEN, StateDir
from roost.system.errors import ClusterError
from roost_cli.output.messages import print_json, warn

if TYPE_CHECKING:
    from roost.v1.control_plane_pb2 import GetStatusResponse as Status
    from roost_cli.control.client import ControlClient

_START_TIMEOUT_S = 20.0
_POLL_S = 0.02


def link(address: str | None, url: str | None, *, json: bool) -> None:
    state_dir = StateDir.current()
    url = checked_url(url) if url else _find_url(state_dir, address)
    _print(_access(url, state_dir.require(TOKEN)), json)


def ray_link(address: str, url: str | None, *, json: bool) -> None:
    """Print the link to the dashboard that `roost dashboard --ray` runs for this address."""
    from roost.ray_cluster.access import checked_address

    state_dir, address = StateDir.current(), checked_address(address)
    token_setting, url_setting = ray_settings(address)
    url = checked_url(url) if url else state_dir.stored(url_setting)
    if not url or not (token := state_dir.get(token_setting)):
        raise ClusterError(
            f"no dashboard of Ray at {address} runs from {state_dir.path}: start one with "
            f"`roost dashboard --ray {address}`"
        )
    _print(_access(url, token), json)


def _print(found: dict[str, str], json: bool) -> None:
    if json:
        print_json(found)
    else:
        print(found["link"])


def access_of(state_dir: StateDir) -> dict[str, str] | None:
    """Return the URL, link and key of the dashboard that `up` started there, if it did."""
    url, token = state_dir.stored(DASHBOARD_URL), state_dir.stored(TOKEN)
    return _access(url, token) if url and token else None


def _access(url: str, token: str) -> dict[str, str]:
    return {"url": url, "link": sign_in_link(url, token), "key": read_only_key(token)}


def wait_for_start(state_dir: StateDir, client: "ControlClient", status: "Status") -> "Status":
    """Wait until the status lists the dashboard that `up` started, and return the last status.

    It warns if the dashboard has failed, and gives up in silence if it is only slow.
    """
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not (problem := state_dir.stored(DASHBOARD_PROBLEM)):
        if state_dir.stored(DASHBOARD_URL) in _urls(status) or time.monotonic() > deadline:
            return status
        time.sleep(_POLL_S)
        status = client.status()
    warn(f"the cluster runs with no dashboard, which `roost dashboard` can start: {problem}")
    return status


def _find_url(state_dir: StateDir, address: str | None) -> str:
    """Return the dashboard's URL, from the state directory or else from the cluster."""
    # The state directory is tried first, as the link is most wanted when the head does not answer.
    is_own = (address or state_dir.get(ADDRESS)) == state_dir.stored(ADDRESS)
    if (
        is_own
        and (url := state_dir.stored(DASHBOARD_URL))
        and process_records.running(state_dir, services.DASHBOARD)
    ):
        return url
    from roost_cli.control.client import ControlClient

    client = ControlClient(address, state_dir.require(TOKEN)) if address else ControlClient.find()
    if urls := _urls(client.status()):
        return urls[0]
    raise ClusterError(
        "the cluster lists no dashboard: start one with `roost dashboard`, or add --url for one "
        "that runs elsewhere"
    )


def _urls(status: "Status") -> list[str]:
    return [service.url for service in status.services if service.role == services.DASHBOARD]
