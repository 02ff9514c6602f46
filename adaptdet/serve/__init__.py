"""`adaptdet serve`: the runtime's web page for one directory, and its demo."""
