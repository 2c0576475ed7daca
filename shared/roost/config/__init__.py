"""Internal: the readers that turn a user's files into a cluster spec, a workload or prices.

`files` has the entry point for each kind of file. It hands a cluster file to `launcher` or
`kuberay`, one for each family of formats, and `machines` knows the clouds' instance types. The
modules at this level are what the readers share: YAML values that know their line, findings, checks
of keys, and the result types. Nothing here writes a file or uses the network.
"""
