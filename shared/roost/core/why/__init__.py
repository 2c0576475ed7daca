"""A reason for every wait, worked out from the state by the code that schedules and plans."""
