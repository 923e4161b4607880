"""A test program: Python source, the arrays that it is given, and how it is to be run."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Input(NamedTuple):
    value: np.ndarray
    #: Other values for the call that traces, so that whatever a trace freezes shows.
    decoy: np.ndarray
    #: "argument", "closed over", or "frozen" for a closed-over Parameter without a gradient.
    role: str = "argument"


@dataclass(frozen=True)
class Program:
    """`body` is that of a function of the inputs. It returns a list, which starts with a loss."""

    seed: int
    body: str
    inputs: dict[str, Input]
    #: The name of one of `checks.MODES`.
    mode: str
    #: How far the results may be from NumPy's, as a share of their size.
    tolerance: float
    #: The compiler's constants that are changed while it runs.
    settings: dict[str, object] = field(default_factory=dict)

    @property
    def source(self):
        lines = [f"def program({', '.join(self.inputs)}):"]
        return "\n".join(lines + [f"    {line}" for line in self.body.splitlines()])

    @property
    def values(self):
        return [x.value for x in self.inputs.values()]

    def __str__(self):
        lines = [f"# Seed {self.seed}, checked as: {self.mode}"]
        lines += [f"# {name} = {_shown(value)}" for name, value in self.settings.items()]
        lines += [
            f"# {name}: {x.value.dtype}{list(x.value.shape)}, {x.role}"
            for name, x in self.inputs.items()
        ]
        return "\n".join([*lines, self.source])


def _shown(value):
    return [x.__name__ for x in value] if isinstance(value, tuple) else value


def defined(source, namespace):
    """The function that `source` defines, which is text or a syntax tree."""
    exec(compile(source, "<program>", "exec"), names := dict(namespace))
    return names["program"]
