"""The options that the commands on architecture files share."""

import argparse
import importlib
import os
import re
import sys
from dataclasses import fields
from datetime import UTC, datetime

from parallel_ad.architecture.loading import Examination
from parallel_ad.tables.files import DataFile, Options, TableReading


def add_architecture(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("architecture", help="a PRAD architecture file")
    add("--wiring", metavar="FILE", help="default: the architecture file's own")
    about = "replace a size of the wiring; may be repeated"
    add("--size", type=_size, action="append", default=[], metavar="NAME=N", help=about)
    add_types(parser)


def add_types(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--types", metavar="MODULE", help="import this module, which registers operation types"
    )


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", help="a CSV (also .gz, .bz2, .xz, .zip), .xlsx or .npz file")
    add = parser.add_argument_group("reading a table", "Each overrides a guess.").add_argument
    add("--encoding", help="of the CSV file (default: utf-8)")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--separator", type=_separator, metavar="MARK", help="one character, 'tab' or 'space'")
    add("--sheet", metavar="NAME", help="of the workbook")
    add("--header-row", type=_line, metavar="LINE", help="the line of the names, or 0 for none")
    add("--rows", type=_lines, metavar="FIRST:LAST", help="the lines of data, such as 5:120 or 2:")
    add("--time", action="append", metavar="NAME", help="the column of dates; may be repeated")
    add("--date-format", type=_date_format, metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--order", choices=["oldest-first", "newest-first"], help="of the rows, whatever the dates")


def _separator(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character, 'tab' or 'space': {text!r}")
    return mark


def _line(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected the number of a line: {text!r}")
    return int(text)


def _lines(text: str) -> tuple[int, int]:
    first, colon, last = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"expected two lines, as in 5:120 or 2: {text!r}")
    return _line(first or "1"), _line(last) if last else sys.maxsize


def _date_format(text: str) -> str:
    try:
        if "%" not in text:
            raise ValueError
        datetime.strptime(datetime.now(UTC).strftime(text), text)
    except (ValueError, re.error):
        raise argparse.ArgumentTypeError(f"expected a format such as %d/%m/%Y: {text!r}") from None
    return text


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


def data_file(arguments: argparse.Namespace, trained: TableReading) -> DataFile:
    given = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    return DataFile(arguments.data, Options(**given), trained)


def refuse_to_replace(path: str | None, *sources: str | None) -> None:
    for source in filter(None, sources):
        if path and os.path.exists(path) and os.path.samefile(path, source):
            raise ValueError(f"writing {path} would destroy an input. Choose another name.")
