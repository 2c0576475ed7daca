"""`connect` and `disconnect`, Ray's older names for `init("ray://HOST:PORT")` and `shutdown`."""

import time
from typing import Any

from roost.sdk.driver import lifecycle
from roost.state_dir.folder import TLS_CA
from roost.state_dir.tls_switch import USE_TLS_VARIABLE

__all__ = ["connect", "disconnect"]

_RETRY_PAUSE_S = 1.0


def connect(
    conn_str: str,
    secure: bool = False,
    metadata: list[tuple[str, str]] | None = None,
    connection_retries: int = 3,
    job_config: Any = None,
    namespace: str | None = None,
    *,
    ignore_version: bool = False,
    ray_init_kwargs: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Join the cluster at HOST:PORT as `init` does, and return its `address_info`.

    It tries `connection_retries` times. With `secure`, it raises unless TLS is configured.
    `ray_init_kwargs` are further arguments for `init`.
    """
    from roost.rpc.introduction import rules_out_plain_text

    if secure and not rules_out_plain_text():
        raise ValueError(f"secure=True needs {USE_TLS_VARIABLE}=1, or {TLS_CA.variable}")
    given = {
        "job_config": job_config,
        "namespace": namespace,
        "metadata": metadata or None,
        "ignore_version": ignore_version or None,
    }
    arguments = (ray_init_kwargs or {}) | {k: v for k, v in given.items() if v is not None}
    for _ in range(connection_retries - 1):
        try:
            return lifecycle.init(conn_str, **arguments).address_info
        except ConnectionError:
            time.sleep(_RETRY_PAUSE_S)
    return lifecycle.init(conn_str, **arguments).address_info


def disconnect() -> None:
    """End the job, as `shutdown` does."""
    lifecycle.shutdown()


def __dir__() -> list[str]:
    return __all__
