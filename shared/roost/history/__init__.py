"""Internal: answer questions about the past, from a cluster's log or from an export of it.

The GCS runs this over the live log, and the CLI over a file. It only reads. `log_source` says what
both have in common, and answers status and why for a past moment; `state_cache` makes that quick.
`story` is `roost history`, with `narrator`, `story_lines`, `subjects` and `task_progress` under it.
`timeline` and `running_sums` give the dashboard's charts, and `cost` is `roost cost`. `export_file`
and `redaction` write and read exports.
"""
