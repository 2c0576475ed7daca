"""What a submitted job's command is told of its job, for `init` to read."""

JOB_ID_VARIABLE = "ROOST_JOB_ID"
JOB_PRIORITY_VARIABLE = "ROOST_JOB_PRIORITY"
