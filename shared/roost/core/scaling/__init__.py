"""What to launch and what to let go: the caps, the planner, and the autoscaler's decisions."""
