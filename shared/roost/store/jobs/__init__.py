"""What Redis keeps for submitted jobs beside the log: their `uploads`."""
