"""Internal: builds a cluster's Prometheus metrics, for the GCS leader and `dashboard --ray`.

`series` has the keys of what is counted, `gauges` reads current values from the state, and
`exposition` turns both into text. Programs' own metrics add up in a `table`, and travel from
raylets to the leader through `stream`.
"""
