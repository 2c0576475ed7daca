"""Reads and checks what the user gives a command: cluster files, environments, amounts, times."""
