"""Which nodes to launch for the waiting demand, within the cluster's caps."""
