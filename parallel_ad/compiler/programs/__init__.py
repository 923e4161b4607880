"""What `jit` makes: compiled Graphs, and Programs of them that stand for whole calls."""
