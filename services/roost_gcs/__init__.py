"""Internal: the GCS, the only service that allocates resources and writes the cluster's log.

`service` starts a `replica`, which follows the log and runs a `leader` when it is elected. The
leader does the input and output around `roost.core`, which makes every decision. Users reach it
through `control_plane`, and raylets through `call_streams` and `report_intake`. `history` answers
questions about the past, and `metrics` builds what Prometheus reads. `memory` keeps what is
stored within Redis' `maxmemory`, `jobs` takes in what submitted jobs bring, and `logs` reads
what work has printed.

A replica keeps a `log_copy`. If Redis may have lost data, its `candidate` holds a `roll_call`, and
the replica with the latest copy is elected and runs a `healer` before it leads.
"""
