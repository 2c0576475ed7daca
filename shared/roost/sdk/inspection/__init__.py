"""What a driver or worker tells its raylet about itself: `metric_buffer` and `own_stacks`."""
