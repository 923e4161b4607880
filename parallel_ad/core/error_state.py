"""Tells quickly whether `np.errstate` asks for errors, which compiled code cannot raise."""

from contextvars import ContextVar, copy_context

import numpy as np


def _numpys_error_state() -> ContextVar[object]:
    before = copy_context()
    with np.errstate(over="print"):
        return next(x for x, value in copy_context().items() if before.get(x) is not value)


#: Holds an object that is replaced whenever `np.errstate` changes. `np.geterr` takes much longer.
error_state = _numpys_error_state()
#: The last such object that was found to ask for no more than warnings.
harmless_state: list[object] = [None]


def raises_on_errors() -> bool:
    """Whether NumPy is set to do more than warn of a floating-point error."""
    if (state := error_state.get()) is not harmless_state[0]:
        if not {"raise", "call", "log"}.isdisjoint(np.geterr().values()):
            return True
        harmless_state[0] = state
    return False
