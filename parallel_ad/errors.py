"""The exceptions that callers may want to catch by name."""


class GraphError(RuntimeError):
    """The graph cannot give a right gradient for what was asked."""


class GraphFreedError(GraphError):
    """An earlier backward pass freed part of the graph."""


class TraceError(RuntimeError):
    """A function did something that `jit` cannot replay."""


class AnomalyError(FloatingPointError):
    """`detect_anomaly` saw an operation make a NaN."""
