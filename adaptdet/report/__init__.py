"""The visual output of a run: plots, contact sheets, and the self-contained page that embeds them."""
