"""Internal: the GCS, the only service that allocates resources and writes the cluster's log.

`service` starts a `replica`, which follows the log and runs a `leader` when it is elected. The
leader does the input and output around `roost.core`, which makes every decision. Users reach it
through `control_plane`, and raylets through `call_streams` and `report_intake`. `history` answers
questions about the past, and `metrics` builds what Prometheus reads.
"""
