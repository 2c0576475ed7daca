"""The values that every layer shares: amounts, shapes, labels, specs and reason codes."""
