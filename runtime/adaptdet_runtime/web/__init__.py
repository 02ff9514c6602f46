"""The web page and its JSON API. Starlette, uvicorn and ruamel.yaml come with the `web` extra."""
