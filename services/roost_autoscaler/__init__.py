"""Internal: the autoscaler, which plans launches and keeps a provider in step with the log."""
