"""Online multi-object tracking."""
