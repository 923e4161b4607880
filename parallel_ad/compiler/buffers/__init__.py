"""The compiler's later stages: instructions over strided views, tiles, tasks and memory."""
