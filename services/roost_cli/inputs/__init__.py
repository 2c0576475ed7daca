"""What a command is given: cluster files, amounts and times."""
