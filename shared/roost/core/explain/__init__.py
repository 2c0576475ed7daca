"""The words of each reason: its detail and its fix."""
