"""The JSON API, one module per view. Each has a `ROUTES` table of (method, path, handler)."""
