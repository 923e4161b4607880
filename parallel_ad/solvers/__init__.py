"""Iterative methods, written on `scan` and `while_loop`."""
