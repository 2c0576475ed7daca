"""Internal: addresses, listening sockets and the HTTP server."""
