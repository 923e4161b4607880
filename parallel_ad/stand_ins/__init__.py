"""Tensors and containers that stand for plain values under `jit`, loops and `data_parallel`."""
