"""The autoscaler's decisions: what to propose, and what to ask of a provider."""
