"""What this machine offers a raylet: resources, a private folder, and limits."""
