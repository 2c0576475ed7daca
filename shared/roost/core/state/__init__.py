"""The cluster's state: the records that the fold keeps, and plain lookups on them."""
