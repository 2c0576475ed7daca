"""Starting, supervising and stopping a cluster whose head is on this machine."""
