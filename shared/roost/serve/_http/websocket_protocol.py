"""The protocol that uvicorn speaks on the proxy's WebSockets. The first of them loads it."""

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """Uvicorn's protocol, which does not blame a client for a pong that the proxy has not read."""

    def keepalive_timeout(self) -> None:
        """Close the connection, or ping again if reading has paused for a busy application."""
        if self.read_paused:
            self.send_keepalive_ping()
        else:
            super().keepalive_timeout()
