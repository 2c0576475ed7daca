"""Shows the state as the public API and the commands need it. Nothing here changes a cluster.

`answers` is the GCS's entry: it answers calls and `why`, with `subject` to tell what a user means.
`status` builds the status, with `waiting_list` and `holdings`, and `shorten` cuts it to a size.
`descriptions` words events, and `preview` shows what a new cluster would do with a workload.
`jobs` shows jobs in detail.
"""
