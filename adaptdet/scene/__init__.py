"""What a camera shows without labels: its background, its perspective, whether it moves."""
