"""Internal: generated code for reports, events and calls between services."""
