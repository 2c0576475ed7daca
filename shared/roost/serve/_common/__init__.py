"""What Serve's other packages share: messages, actors' names and options, and small helpers."""
