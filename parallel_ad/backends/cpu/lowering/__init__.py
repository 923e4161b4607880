"""Turns a Graph's Steps into instructions."""
