"""`jit`: records Graphs, guards them and optimises them. A back end runs them."""
