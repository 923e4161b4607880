"""Tensors, operations and the nodes that join them."""
