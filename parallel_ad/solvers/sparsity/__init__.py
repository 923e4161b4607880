"""Sparse Jacobians and Hessians: finding their patterns, colouring them, and computing values."""
