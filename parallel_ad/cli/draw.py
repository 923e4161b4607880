"""`parallel-ad draw`."""

import argparse
import sys

from parallel_ad.architecture.diagram import Diagram
from parallel_ad.cli.architecture_options import add_architecture, examine
from parallel_ad.drawing import finish


def configure(parser: argparse.ArgumentParser) -> None:
    add_architecture(parser)
    parser.add_argument(
        "-o", "--out", metavar="FILE", help=".svg, .png, .pdf or .dot (default: print the source)"
    )


def run(arguments: argparse.Namespace) -> int:
    examination = examine(arguments)
    template, findings = examination.template, examination.findings
    if template is None or not template.complete or not template.entries:
        findings.raise_faults()
    assert template is not None
    # A picture helps to find a fault, so only a file that cannot be read goes without one.
    source = finish(Diagram(template, examination.wiring, examination.plan), arguments.out)
    if arguments.out is None:
        print(source, end="")
    for fault in findings.faults.values():
        print(f"fault: {fault}", file=sys.stderr)
    return int(bool(findings.faults))
