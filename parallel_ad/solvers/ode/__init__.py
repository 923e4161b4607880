"""Ordinary differential equations, and the further equations that their derivatives obey."""
