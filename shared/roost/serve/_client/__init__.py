"""What a driver does with Serve: it deploys, inspects and stops applications.

`functions` has the public functions, which use `releases` to deploy and `proxy_lifecycle` to start
and stop the proxy. `manifest` deploys for `roost apply` and `roost serve deploy`, `foreground` is
`roost serve run`, and `overview` reads for `roost serve status`.
"""
