"""Why a function is not pure, and where."""

import functools
import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from parallel_ad.observation.trust import is_trusted, module_of


class Obstacle(NamedTuple):
    reason: str  # "changes `self.steps`"
    place: str  # "train.py:12", or empty

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


class Impure(Exception):
    """A speculative run was given up, and has left no trace."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


_file_name = functools.lru_cache(maxsize=256)(os.path.basename)


def place_in(code: CodeType, line: int | None = None) -> str:
    return f"{_file_name(code.co_filename)}:{line or code.co_firstlineno}"


def users_line() -> str:
    """`file:line` of the nearest frame that is not of the library, or of NumPy on its way here."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_trusted(module_of(frame.f_globals)):
        frame = frame.f_back
    return "" if frame is None else place_in(frame.f_code, frame.f_lineno)
