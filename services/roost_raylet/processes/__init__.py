"""Starts every child process of a raylet, through a fork server.

In the raylet, `forks` asks for processes, and `output` and `command_output` read what they print.
`fork_server` is a process of its own, and `fork_protocol` has the records between the two. The rest
runs in a child: `launch` makes it a worker (`activation`), an installer (`installer`, `indexes`) or
a `command`.

A worker with a `py_executable` goes through `bootstrap`. `templates` keeps the further fork servers
that have Tune, Train or Data loaded.
"""
