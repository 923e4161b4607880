"""Engines, the one scheduler and the one tiler, for eager and compiled work alike."""
