"""The streams that carry messages: to this node's drivers and workers, and to other raylets."""
