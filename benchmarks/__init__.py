"""`make bench`. See docs/speed.md."""
