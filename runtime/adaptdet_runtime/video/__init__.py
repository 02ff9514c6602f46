"""Video files, image directories and live streams as timestamped frames, and H.264 output."""
