"""A boosted cascade over granules of colour and gradient channels."""
