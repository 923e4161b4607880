"""`jit`: trace a function into a flat program, optimise it, schedule it, and replay it."""
