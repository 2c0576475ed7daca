"""Exchanges an instance's ticket for the cluster's secrets, once. The kit server calls it.

A ticket is worked out from the token and the launch, so every autoscaler knows it, and nothing
stores it. It is good while its instance is launching. Redis keeps who has spent it.
"""

import base64
from collections.abc import Awaitable, Callable
from typing import Annotated

import msgspec

from roost.core.model.states import InstanceState
from roost.core.state.cluster import State
from roost.kit.bootstrap import KitFailure
from roost.state_dir.folder import TOKEN, StateDir
from roost.store.cluster_store import WRITE_EVEN_IF_FULL, ClusterStore
from roost_autoscaler.providers.join_config import load_join_config, ticket_key

# The record outlasts its launch's deadline by this much, in case the GCS is late to enforce that.
_KEPT_LONGER_MS = 24 * 3600 * 1000
# Stores the first claim to a ticket, and returns it. KEYS: the ticket's. ARGV: a claim, a lifetime.
_CLAIM = f"""{WRITE_EVEN_IF_FULL}
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
return redis.call('GET', KEYS[1])
"""


class TicketClaim(msgspec.Struct):
    """A request for the secrets. A machine that asks again gives the same random `claim`."""

    instance_id: Annotated[str, msgspec.Meta(max_length=100)]
    claim: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}$")]


class Tickets:
    """`current_state` returns a state that has all of the log, or raises `Unavailable`."""

    def __init__(
        self,
        state_dir: StateDir,
        store: ClusterStore,
        current_state: Callable[[], Awaitable[State]],
    ) -> None:
        self._state_dir, self._store, self._current_state = state_dir, store, current_state

    async def redeem(
        self, claim: TicketClaim, is_signed_with: Callable[[str], bool]
    ) -> tuple[str, dict[str, str]]:
        """Return the ticket's key and the secret files in base64, or raise `KitFailure`."""
        state, id = await self._current_state(), claim.instance_id
        instance = state.instances.live.get(id)
        key = ticket_key(
            self._state_dir.require(TOKEN), id, instance.launched_ms if instance else 0
        )
        if instance is None or instance.state is InstanceState.STOPPING or not is_signed_with(key):
            raise KitFailure("TICKET_EXPIRED", "the cluster is not waiting for such an instance")
        spent = KitFailure(
            "TICKET_SPENT",
            "if this machine has not restarted, someone else has read its user data and has the "
            "cluster's token. Start the cluster anew, with another",
        )
        if instance.state is not InstanceState.LAUNCHING:
            raise spent
        secrets = (await load_join_config(self._state_dir)).secrets
        record = self._store.key(f"ticket:{id}:{instance.launched_ms}")
        lifetime_ms = state.spec.launch_timeout_ms + _KEPT_LONGER_MS
        first = await self._store.redis.command("EVAL", _CLAIM, 1, record, claim.claim, lifetime_ms)
        if first.decode() != claim.claim:
            raise spent
        return key, {name: base64.b64encode(each).decode() for name, each in secrets.items()}
