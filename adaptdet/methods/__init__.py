"""Adaptation methods: each takes a detector and a video, and returns a better detector with what it mined."""
