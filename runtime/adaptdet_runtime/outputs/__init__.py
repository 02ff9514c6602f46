"""What the service writes besides its database: the events file, the totals file, MQTT, tracks and video."""
