"""How the calls of a compiled function ran, as its `explain` tells."""

import re
from typing import NamedTuple


class Ways(NamedTuple):
    replayed: int
    followed: int
    eager: int
    #: The calls that recorded something new, and the plans that they compiled.
    recorded: int
    plans: int


def ways(compiled):
    text = compiled.explain()
    counts = re.findall(r"^  \w+: (\d+)", text, re.MULTILINE)
    return Ways(*map(int, counts), int(re.search(r"(\d+) plans?$", text)[1]))


def replayed(compiled, *args, **kwargs):
    """The result of the third of three calls, which must be a replay."""
    compiled(*args, **kwargs), compiled(*args, **kwargs)
    before = ways(compiled).replayed
    result = compiled(*args, **kwargs)
    assert ways(compiled).replayed == before + 1, compiled.explain()
    return result
