"""The environment variables in which a raylet tells a submitted command its job, for `init`."""

# The path of a file that holds a SubmittedEnvironment as JSON.
JOB_ENVIRONMENT_VARIABLE = "ROOST_JOB_ENVIRONMENT"
JOB_ID_VARIABLE = "ROOST_JOB_ID"
JOB_PREEMPTIBLE_VARIABLE = "ROOST_JOB_PREEMPTIBLE"
JOB_PRIORITY_VARIABLE = "ROOST_JOB_PRIORITY"
JOB_TRY_VARIABLE = "ROOST_JOB_TRY"
