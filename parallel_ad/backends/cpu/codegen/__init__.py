"""Turns groups of instructions into machine code. `fusion.py` is the way in."""
