"""The exceptions that callers may want to catch by name."""


class GraphError(RuntimeError):
    """The graph cannot give a right gradient for what was asked."""


class GraphFreedError(GraphError):
    """An earlier backward pass freed part of the graph."""


class TraceError(RuntimeError):
    """A function did something that a recording of it cannot stand for."""


class ShapeError(TraceError):
    """A shape that depends on values is not the one that was recorded."""


class NumberError(TraceError):
    """A traced Python int cannot do what Python's own would, such as grow past 64 bits."""


class AnomalyError(FloatingPointError):
    """`detect_anomaly` saw an operation make a NaN."""
