"""A back end takes an optimised Graph, and gives something to call."""
