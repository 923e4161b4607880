"""Scaling curves as a table and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from parallel_ad.scaling.callers import CallerCurve
from parallel_ad.scaling.measure import Curve, Spread

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def table(curve: Curve) -> Iterator[str]:
    yield _label(curve)
    yield f"  {'workers':>7}  {'step ms':<28}{'speed-up':<22}efficiency"
    for point in curve.points:
        digits = 2 if point.seconds.median >= 1e-3 else 4
        time = _cell(point.seconds, f".{digits}f", scale=1e3)
        speedup, efficiency = _cell(point.speedup, ".2f"), _cell(point.efficiency, ".0%")
        yield f"  {point.workers:>7}  {time:<27} {speedup:<21} {efficiency}"


def callers_table(curve: CallerCurve) -> Iterator[str]:
    yield f"{_label(curve)}, threads that share an engine of {curve.workers}"
    yield f"  {'callers':>7}  {'steps a second':<28}over one caller"
    for point in curve.points:
        rate = _cell(point.steps_a_second, ".0f" if point.steps_a_second.median >= 100 else ".2f")
        yield f"  {point.callers:>7}  {rate:<27} {_cell(point.speedup, '.2f')}"


def _cell(spread: Spread, style: str, scale: float = 1.0) -> str:
    median, low, high = (format(x * scale, style) for x in (spread.median, spread.low, spread.high))
    return median if spread.low == spread.high else f"{median} ({low}-{high})"


def _label(curve: Curve | CallerCurve) -> str:
    name = curve.workload if curve.workload.isprintable() else ascii(curve.workload)
    return f"{name}, {curve.mode}"


def new_figure(path: Path) -> "Figure":
    """Raises if a plot could not be written in this format."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('A plot needs matplotlib: pip install "parallel-ad[plot]"') from error
    figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"Cannot tell a plot's format from {path}; end it in .png, .svg or .pdf.")
    return figure


def plot(curves: Sequence[Curve], figure: "Figure") -> None:
    axes = figure.add_subplot()
    counts = sorted({point.workers for curve in curves for point in curve.points})
    lines = axes.plot(counts, counts, ":", color="grey")
    names = list(dict.fromkeys(curve.workload for curve in curves))
    for curve in curves:
        colour, style = f"C{names.index(curve.workload)}", "o-" if curve.mode == "jit" else "s--"
        workers = [point.workers for point in curve.points]
        speedups = [point.speedup for point in curve.points]
        lines += axes.plot(workers, [s.median for s in speedups], style, color=colour)
        lows, highs = [s.low for s in speedups], [s.high for s in speedups]
        axes.fill_between(workers, lows, highs, color=colour, alpha=0.1, linewidth=0)
    axes.set(xlabel="workers", ylabel="speed-up over one worker", xticks=counts, ylim=(0, None))
    # The names go in afterwards: a legend reads "$" as mathematics, and may drop "_name".
    labels = ["ideal", *map(_label, curves)]
    legend = figure.legend(lines, ["name"] * len(lines), loc="outside right upper")
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
