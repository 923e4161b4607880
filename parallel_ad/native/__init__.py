"""The C extension, or None where it was not built or PARALLEL_AD_NATIVE=0 turns it off."""

import importlib
import importlib.util
import os
from typing import Any

#: In a plan, an operand is `offset << BASE_BITS | base`.
BASE_BITS = 24
_NAME = f"{__name__}._extension"
_wanted = os.environ.get("PARALLEL_AD_NATIVE") != "0"

extension: Any = (
    importlib.import_module(_NAME) if _wanted and importlib.util.find_spec(_NAME) else None
)
