"""`parallel-ad check`."""

import argparse

from parallel_ad.architecture.signatures import describe
from parallel_ad.cli.architecture_options import add_architecture, examine


def configure(parser: argparse.ArgumentParser) -> None:
    add_architecture(parser)


def run(arguments: argparse.Namespace) -> int:
    examination = examine(arguments)
    report, template, plan = examination.report(), examination.template, examination.plan
    if report.required_names:
        print(f"Names for wiring to supply: {', '.join(report.required_names)}")
    if report.required_sizes:
        print(f"Sizes for wiring to supply: {', '.join(report.required_sizes)}")
    for note in report.notes:
        print(f"note: {note}")
    for fault in report.faults:
        print(f"fault: {fault}")
    if report.faults or template is None:
        print(f"{len(report.faults)} fault{'s' * (len(report.faults) > 1)}.")
        return 1
    for slot in plan.results if plan else ():
        assert plan is not None
        axes, shape = plan.result_shape(slot)
        print(f"Result {slot}: steps x {describe(axes[1:] + shape)}")
    checked = "names and shapes" if plan else "structure; shapes need wiring"
    print(f"{template.name}: {len(template.entries)} operations, no faults ({checked}).")
    return 0
