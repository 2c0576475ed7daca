"""As owner and borrower: the objects that this node knows, and where their values are stored."""
