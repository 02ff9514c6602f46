"""Image features as differentiable torch code for any device."""
