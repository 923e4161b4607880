"""The options that the commands on architecture files share."""

import argparse
import importlib
import os
import sys

from parallel_ad.architecture.loading import Examination
from parallel_ad.architecture.tables import DataFile


def add_architecture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("architecture", help="a PRAD architecture file")
    parser.add_argument("--wiring", metavar="FILE", help="default: the architecture file's own")
    parser.add_argument(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=N",
        help="replace a size of the wiring; may be repeated",
    )
    add_types(parser)


def add_types(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--types", metavar="MODULE", help="import this module, which registers operation types"
    )


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a CSV or .npz file")
    parser.add_argument("--encoding", default="utf-8", help="of the CSV file (default: utf-8)")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', where both would fit"
    )


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if not value.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name and a number, as in hidden=8: {text!r}")
    return name.strip(), int(value)


def import_types(arguments: argparse.Namespace) -> None:
    if arguments.types:
        sys.path.append(os.getcwd())  # An installed command does not look there by itself.
        importlib.import_module(arguments.types.removesuffix(".py"))


def examine(arguments: argparse.Namespace) -> Examination:
    import_types(arguments)
    return Examination(arguments.architecture, arguments.wiring, dict(arguments.size))


def data_file(arguments: argparse.Namespace) -> DataFile:
    return DataFile(arguments.data, arguments.encoding, arguments.decimal)


def refuse_to_replace(path: str | None, *sources: str | None) -> None:
    for source in filter(None, sources):
        if path and os.path.exists(path) and os.path.samefile(path, source):
            raise ValueError(f"writing {path} would destroy an input. Choose another name.")
