"""The autoscaler's decisions, as pure functions that its service calls.

`propose` says which launches, cancellations and drains to propose to the GCS, and `reconcile`
says what to ask of the provider so that it matches the log.
"""
