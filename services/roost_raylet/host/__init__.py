"""As host: the leases granted on this node, and the workers that run them."""
