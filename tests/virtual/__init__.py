"""A whole cluster on the production core, with virtual raylets, provider and clock."""
