"""Reads and checks what the user gives a command: cluster files, amounts and times."""
