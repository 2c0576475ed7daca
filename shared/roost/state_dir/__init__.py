"""Internal: the state directory, ROOST_HOME, and the files that a cluster keeps there.

`folder` reads and writes its settings. `first_spec`, `dashboard_key` and `format_version` each
look after one kind of file in it, and `tls_switch` reads ROOST_USE_TLS. Every service, command and
driver may use them.
"""
