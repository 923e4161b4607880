"""Measures how a step scales with threads, for `parallel-ad bench`."""
