"""Replaying: a function that was seen to be pure is skipped, and only its plans run."""
