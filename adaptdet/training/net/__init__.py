"""Training the student network, on still images or on one scene."""
