"""Internal: the driver's and the worker's side of a raylet."""
