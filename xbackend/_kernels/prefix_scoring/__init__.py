"""Prefix probabilities, for a search that adds one label at a time."""
