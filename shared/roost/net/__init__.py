"""Internal: networking below gRPC and beside it.

`addresses` works on addresses and URLs as text, and `sockets` opens listening sockets.
`http_server`, with `http_connection`, is the HTTP server of the dashboard and of Serve's proxy.
"""
