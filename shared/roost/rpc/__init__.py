"""Internal: what Roost's processes need to talk gRPC to one another.

`channels` and `server` are the two ends, with the settings from `tls`. `message_limits` and
`call_errors` deal with what is too large and what fails. `leader_client` follows the GCS leader
across failovers, and `discovery` finds Redis for a joining raylet. `as_json` converts replies to
JSON, and `grace_period` reads how long a client may take to reconnect. With `introduction`, the
token stands in for TLS settings.
"""
