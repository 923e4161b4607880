"""The version, for the parts that print it and for the build."""

__version__ = "0.1.0"
