"""The HTTP proxy: one actor on the head, which passes requests on to replicas.

`proxy` is the actor and its server, `app` matches a path to a deployment, `bodies` buffers the
request, and `relay` sends it and streams the response back. `websocket_relay` does that both ways
for a WebSocket, which uvicorn reads with `websocket_protocol`.
"""
