"""Functions that take a function and differentiate it. They nest to any order."""
