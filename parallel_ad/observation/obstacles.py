"""Why a function is not pure, and where."""

import functools
import os
from types import CodeType
from typing import NamedTuple

from parallel_ad.core.introspection import callers
from parallel_ad.observation.trust import is_trusted, module_of


class Obstacle(NamedTuple):
    reason: str  # "changes `self.steps`"
    place: str  # "train.py:12", or empty

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


class ObstacleFound(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


class Impure(ObstacleFound):
    """A speculative run was given up, and has left no side effect."""


_file_name = functools.lru_cache(maxsize=256)(os.path.basename)


def place_in(code: CodeType, line: int | None = None) -> str:
    return f"{_file_name(code.co_filename)}:{line or code.co_firstlineno}"


def users_line() -> str:
    """`file:line` of the nearest frame that is not in trusted code."""
    frames = (frame for frame in callers() if not is_trusted(module_of(frame.f_globals)))
    return next((place_in(frame.f_code, frame.f_lineno) for frame in frames), "")
