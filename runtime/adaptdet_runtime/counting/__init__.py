"""Line crossings and zone visits, computed from trajectories."""
