"""Online sample collection: section 2 of the boosted adaptation paper. Only `methods.boosted` imports this package."""
