"""Whether waiting demand can ever run, and the reason code of each wait."""
