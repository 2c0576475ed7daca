"""Internal: what every Roost process needs: logging, signals, a clock, ids and errors."""
