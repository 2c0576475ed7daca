"""Answers questions about the past in child processes of the GCS, so that the leader is not slowed.

`pool` runs in the GCS, and starts the processes. Each runs `reader`, which reads Redis through
`live_log`. The two sides exchange `frames`.
"""
