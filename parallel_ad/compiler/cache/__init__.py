"""The entry point of `jit`: signatures, guards, and the traces that they choose between."""
