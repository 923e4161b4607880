"""Groups instructions into tasks, and gives their buffers addresses."""
