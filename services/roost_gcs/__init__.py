"""Internal: the GCS, which alone allocates and alone writes the log."""
