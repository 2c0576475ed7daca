"""Internal: the raylet, which runs workers, holds objects and is home to drivers."""
