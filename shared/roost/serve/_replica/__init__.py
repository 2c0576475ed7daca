"""What runs in a replica's process.

`actor` answers routers and the controller, `limiter` admits requests, and `user_code` runs the
deployment's own code. `http_handler` runs HTTP requests, with `lifespan` and `responses`, and
WebSockets with `websocket_session`.

`batching` and `multiplexing` are the decorators for that code, with `batch_queue`, `decorated` and
`request_context`.
"""
