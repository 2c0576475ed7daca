"""What commands, workers and raylets print, kept in Redis within one budget for all.

A *log* is a stream with one process's output, or with that of all the tries of a job's command.
`logs` writes and reads them, `scripts` has the Lua that does so, and `subjects` names the sets of
logs that are read together.
"""
