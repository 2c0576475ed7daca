"""What runs in a replica's process.

`actor` answers routers and the controller, `limiter` admits requests, and `user_code` runs the
deployment's own code. `http_handler` runs HTTP requests, with `lifespan` and `responses`.
"""
