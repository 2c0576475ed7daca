"""Carries a raylet's messages, to its drivers and workers and to other raylets.

`client_links` is the link to one process, and `send_queue` keeps what a link has yet to send.
`remote_links` keeps a remote driver's link while its connection is lost.
`peers` is the interface to other raylets, over the resumable streams of `peer_streams`.
`reachability` checks the network before a node that was cut off joins again.
"""
