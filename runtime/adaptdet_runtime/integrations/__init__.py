"""Home Assistant and Prometheus."""
