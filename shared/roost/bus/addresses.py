"""Hosts and ports as text."""

import socket

_EVERY_INTERFACE = ("0.0.0.0", "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def advertised_address(host: str, port: int) -> str:
    """Where others reach a server that listens on this host and port."""
    return join_address(socket.gethostname() if host in _EVERY_INTERFACE else host, port)
