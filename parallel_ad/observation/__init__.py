"""Watches a function run, to learn whether running it again could be skipped.

A run is *pure* if it changed no object that existed before, and everything it could have read can
be guarded. Whatever is not known to be pure is an obstacle.
"""

from parallel_ad.observation.guards import Guards
from parallel_ad.observation.hook import is_observing, unobserved
from parallel_ad.observation.obstacles import Impure, Obstacle, users_line
from parallel_ad.observation.speculation import speculate
from parallel_ad.observation.watching import Observation

__all__ = [
    "Guards",
    "Impure",
    "Observation",
    "Obstacle",
    "is_observing",
    "speculate",
    "unobserved",
    "users_line",
]
