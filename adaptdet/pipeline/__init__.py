"""The commands behind both entry points: runs, detection, scoring, updates and sweeps."""
