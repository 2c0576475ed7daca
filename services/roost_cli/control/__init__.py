"""Talks to a running cluster, or to an export of its log.

`client` calls the control plane, and `exported_log` answers the same questions from a file.
`node_changes` reports nodes that come and go, and `applications` deploys to Serve. `job_uploads`
sends a job's files, and `entrypoints` submits a RayJob.
"""
