"""Internal: what makes `import ray` give Roost."""
