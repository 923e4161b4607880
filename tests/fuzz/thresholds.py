"""The compiler's thresholds, read from its modules, so that a new one is drawn on at once.

Programs meet them in two ways. Their sizes lie just below, at and just above them. And some
programs run with the thresholds lowered, which is how small arrays pass those of many megabytes.
"""

import importlib
import pkgutil
from contextlib import ExitStack, contextmanager
from unittest import mock

_PACKAGES = "backends.cpu", "compiler.passes", "transforms"
_MODULES = "runtime.tiles", "kernels.panels", "state.frozen", "ir.simplify"
_MODULES += "ir.masked_writes", "core.views"
# Facts of the hardware and of the C code, units of cost, and what makes a vector or a panel one.
_FIXED = {
    *("SCRATCH", "ARENA", "BASE_BITS", "_ALIGNMENT", "_LINE_BYTES", "_MUST_STOP", "_COMPLAIN"),
    *("_LANES", "_PANEL", "_DROPOUT_ROW", "_WINDOW", "_SHORTEST_VECTOR", "_FEWEST_ROWS"),
    *("_DISPATCH", "_PER_ROW", "_STEP_NS", "_CLEAR_WIN", "_FORWARD_HANDICAP", "REPAYING_CALLS"),
}
ALWAYS_GENERATE = "backends.cpu.codegen.fusion.REPAYING_CALLS"
_IN_PYTHON = {
    "backends.cpu.plan.IS_BUILT": False,
    "compiler.programs.native_replay.IS_BUILT": False,
}
_OPTIONAL_PASSES = (
    "compiler.passes.PASSES",
    "backends.cpu.plan.EARLY_PASSES",
    "backends.cpu.plan.PASSES",
    "backends.cpu.plan.LATE_PASSES",
)


def _module(name):
    return importlib.import_module(f"parallel_ad.{name}")


def _modules_in(package):
    found = pkgutil.walk_packages(_module(package).__path__, f"parallel_ad.{package}.")
    return [x.name.removeprefix("parallel_ad.") for x in found]


THRESHOLDS = {
    f"{module}.{name}": value
    for module in [*(x for package in _PACKAGES for x in _modules_in(package)), *_MODULES]
    for name, value in vars(_module(module)).items()
    if name.isupper() and type(value) in (int, float) and value >= 2 and name not in _FIXED
    if module != "backends.cpu.codegen.maths"
}
SIZES = sorted({value for value in THRESHOLDS.values() if type(value) is int})
# What these remember was worked out from the thresholds.
_CACHES = [
    value
    for module in [*_modules_in("kernels"), "backends.cpu.codegen.launches"]
    for value in vars(_module(module)).values()
    if hasattr(value, "cache_clear")
]


def length_near_a_threshold(rng, most, other=1):
    """A length of at most `most`. Times `other`, it is a threshold or one step from it."""
    unit = other * int(rng.choice([1, 1, 4, 8])) if other > 1 else 1
    lengths = [-(-size // unit) for size in SIZES if unit <= size <= most * unit]
    return max(1, int(rng.choice(lengths or [most]) + rng.integers(-1, 2)))


def drawn_settings(rng):
    """Most programs run as users' do."""
    kind, settings = rng.choice(["usual", "generated", "lowered"], p=[0.6, 0.2, 0.2]), {}
    if kind == "lowered":
        factor = int(rng.choice([8, 64, 1024]))
        for name, value in THRESHOLDS.items():
            if rng.random() < (0.8 if value >= 256 else 0.3):
                lowered = max(value / factor, 8) if value >= 256 else max(value / 4, 2)
                settings[name] = type(value)(lowered)
        for name in _OPTIONAL_PASSES:
            if rng.random() < 0.15:
                settings[name] = tuple(x for x in _value_of(name) if rng.random() < 0.5)
        settings[ALWAYS_GENERATE] = float(rng.choice([0, 0, 0, 2000, 1e30]))
        if not settings[ALWAYS_GENERATE] and rng.random() < 0.3:
            settings |= _IN_PYTHON
    elif kind == "generated":
        settings[ALWAYS_GENERATE] = 1e30
    return settings


def _value_of(name):
    module, _, constant = name.rpartition(".")
    return getattr(_module(module), constant)


@contextmanager
def applied(settings):
    def forget():
        for cache in _CACHES if settings.keys() - {ALWAYS_GENERATE} else ():
            cache.cache_clear()

    with ExitStack() as stack:
        stack.callback(forget)
        forget()
        for name, value in settings.items():
            module, _, constant = name.rpartition(".")
            stack.enter_context(mock.patch.object(_module(module), constant, value))
        yield
