"""The key-value store, through which Tune sends its trainables and `collective` its addresses."""

from roost.sdk.cluster_state.kv import delete as _internal_kv_del
from roost.sdk.cluster_state.kv import exists as _internal_kv_exists
from roost.sdk.cluster_state.kv import get as _internal_kv_get
from roost.sdk.cluster_state.kv import list_keys as _internal_kv_list
from roost.sdk.cluster_state.kv import put as _internal_kv_put
from roost.sdk.driver.lifecycle import is_initialized as _internal_kv_initialized

__all__ = [
    "_internal_kv_del",
    "_internal_kv_exists",
    "_internal_kv_get",
    "_internal_kv_initialized",
    "_internal_kv_list",
    "_internal_kv_put",
]
