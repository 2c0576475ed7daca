"""The real GCS, Redis and autoscaler, driven by thousands of simulated raylets."""
