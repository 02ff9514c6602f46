"""Persistent storage of events, totals and trajectories."""
