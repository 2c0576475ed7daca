"""What a driver or worker tells its raylet about itself: its metrics, in `metric_buffer`."""
