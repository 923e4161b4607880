"""A table of samples: its columns of numbers, and a summary of how it was read."""

from collections.abc import Iterable, Sequence
from statistics import mode

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.suggestions import suggestion
from parallel_ad.tables import closing_rows, columns, ordering, timelines
from parallel_ad.tables.cells import are_numbers, column_number, is_comment, key, listed, width
from parallel_ad.tables.files import DataFile
from parallel_ad.tables.layouts import find_layout
from parallel_ad.tables.rows import TableRows


class DataTable:
    """The data rows of a file, oldest first if they are a `series`."""

    def __init__(
        self, file: DataFile, features: Sequence[str], targets: Sequence[str], series: bool
    ) -> None:
        self.file, wanted, options = file, [*features, *targets], file.options
        grid, header, self.reading = find_layout(file, wanted)
        self.reading.order, self.reading.rows = options.order or file.trained.order, options.rows
        padding = [""] * max(len(header.names), *map(len, grid.values()))
        self._header, self._header_line = header.names + padding[len(header.names) :], header.line
        first, last = options.rows or (0, max(grid))
        lines = np.array([k for k in grid if max(first, header.ends + 1) <= k <= last], int)
        body = [row + padding[len(row) :] for row in map(grid.__getitem__, lines.tolist())]
        self._rows = rows = TableRows(file, self.reading, np.array(body, object), lines)
        filled = np.array([any(row) for row in body], bool)
        is_data = [row != self._header and not is_comment(row) for row in body]
        rows.keep(filled & np.array(is_data, bool))
        named = width(self._header)
        if not options.rows:
            named = closing_rows.drop_text(rows, named)
        rows.names = self.reading.columns = self._names(wanted)
        used = set(map(self._position, wanted))
        self._find_time(targets)
        if not options.rows:
            closing_rows.drop_totals(rows, used, series)
        if header.line and not options.header_row:
            self._check_spans(grid, (self._position(x) for x in wanted if not column_number(x)))
        if self.reading.separator:
            self._check_widths(named, np.array([len(grid[k]) for k in rows.lines.tolist()]))
        if series:
            ordering.check_gaps(rows, lines[~filled])
        self._order = ordering.put_oldest_first(rows) if series else ""
        if rows.timeline and len(rows.timeline.readings) == 1:
            self.reading.date_style = rows.timeline.form

    def _names(self, wanted: Sequence[str]) -> list[str]:
        count = max(width(self._header), width((self._rows.cells != "").any(axis=0)))
        trained = self.file.trained.columns
        if self._header_line or not trained:
            return [name or f"column {k}" for k, name in enumerate(self._header[:count], 1)]
        # Without a header, a later file has the columns of training, or just the wanted ones.
        keys, numbers = set(map(key, wanted)), set(map(column_number, wanted))
        only = [name for k, name in enumerate(trained, 1) if key(name) in keys or k in numbers]
        if count not in (len(trained), len(only)):
            raise self.file.error(
                f"it has no row of names and {count} columns, but the network was trained on "
                f"{listed(trained)}. Give all of these, or only {listed(only)}."
            )
        return trained if count == len(trained) else only

    def _position(self, name: str) -> int:
        names, trained, number = self._rows.names, self.file.trained.columns, column_number(name)
        found = [k for k, other in enumerate(names) if other == name]
        found = found or [k for k, other in enumerate(names) if key(other) == key(name)]
        if len(found) > 1:
            raise self.file.error(
                f"{len(found)} columns are named {name!r}. Rename one, or give its number: "
                f"{' or '.join(str(k + 1) for k in found)}."
            )
        if found:
            return found[0]
        if name not in trained and 0 < number <= len(trained or names):
            # A number stands for the column that had it in training, which may have moved.
            return number - 1 if trained in ([], names) else self._position(trained[number - 1])
        if not self._header_line:
            raise self.file.error(
                f"there is no column {name!r}, as no row of names was found. Give a column's "
                f"number, from 1 to {len(names)}, or --header-row."
            )
        raise self.file.error(
            f"there is no column {name!r}.{suggestion(name, names)} If line {self._header_line} "
            f"does not name the columns {listed(names)}, give --header-row or --separator."
        )

    def _find_time(self, targets: Sequence[str]) -> None:
        rows, reading = self._rows, self.reading
        options, trained = self.file.options, self.file.trained
        given = options.time or (trained.time if set(trained.time or ()) <= set(rows.names) else [])
        chosen = [self._position(name) for name in given or ()]
        reading.time = [rows.names[k] for k in chosen] or None
        reading.date_format = options.date_format or trained.date_format
        # A target may look like a time, but does not order the rows.
        reading.targets = [rows.names[self._position(name)] for name in targets] or trained.targets
        others = [k for k, name in enumerate(rows.names) if name not in reading.targets]
        cells = {k: rows.column(k) for k in chosen or others}
        found = list(timelines.candidates(rows.names, cells, reading.date_format, bool(given)))
        # Years and steps can be features too, unlike dates.
        self._dates = {t.columns[0] for t in found if t.form not in ("years", "steps")}
        if options.date_format:
            found = [t for t in found if t.form == options.date_format or t.is_cyclic]
        rows.timeline = timelines.combine(rows.names, cells, found, bool(given))
        if not rows.timeline and (options.time or options.date_format):
            raise self.file.error(
                f"{listed(given) if given else 'the table'} has no dates that can be read. Give "
                "a --date-format that fits, such as %d/%m/%Y, or --order."
            )

    def _check_spans(self, grid: dict[int, list[str]], used: Iterable[int]) -> None:
        """Refuse a name that stands over several columns, as a merged cell does."""
        rows, names, line = self._rows, self._header, self._header_line
        for k in used:
            if k + 1 < len(rows.names) and not names[k + 1] and are_numbers(rows.column(k + 1)):
                for lower in range(line + 1, rows.lines.min()):
                    if sum(map(bool, grid.get(lower, [])[k : k + 2])) == 2:
                        raise self.file.error(
                            f"{names[k]!r} in line {line} stands over several columns, which line "
                            f"{lower} names. Give --header-row {lower} and one of its names, or a "
                            "column's number."
                        )

    def _check_widths(self, named: int, written: Array) -> None:
        """Refuse a line with a cell too many or too few, which shifts the cells after it."""
        rows, separator, filled = self._rows, self.reading.separator, self._rows.cells != ""
        widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
        named = named if self._header_line else mode(widths[:100].tolist())

        def refuse(faulty: Array, counts: Array, advice: str) -> None:
            for row in np.flatnonzero(faulty).tolist():
                found = f"line {rows.lines[row]} has {counts[row]} cells"
                raise self.file.error(f"{found}, but the table has {named}. {advice}")

        quote = f"Put quotes around a value that contains {separator!r}."
        refuse(widths > named, widths, quote)
        if separator == " ":
            # Only last columns of words, such as flags, can be left out without doubt.
            needed = width(are_numbers(x) or not any(x) for x in map(rows.column, range(named)))
            refuse(widths < needed, widths, "Write NA for an empty cell, and no spaces in a name.")
        elif separator == "\t" and sum(map(bool, self._header[:named])) == widths.max() < named:
            refuse(widths < named, widths, "Put one tab between the names, and between the values.")
        elif (widths < named).any():
            # The cell that is pushed out of the table may be an empty one.
            refuse(written > max(mode(written[:100].tolist()), named), written, quote)

    def features(self, targets: Sequence[str], count: int | None = None) -> list[str]:
        """The names of the other columns that measure something, `count` of them if possible."""
        unnamed = [k for k, name in enumerate(self._header) if self._header_line and not name]
        ruled_out = dict.fromkeys(unnamed, "no name") | dict.fromkeys(self._dates, "dates")
        besides = set(map(self._position, targets))
        chosen = columns.choose_features(self._rows, besides, ruled_out, count)
        return [self._rows.names[k] for k in chosen]

    def numbers(self, names: Sequence[str]) -> Array:
        """An array of shape (rows, names). One decimal mark holds for all of them."""
        rows, positions = self._rows, [self._position(name) for name in names]
        used = list(dict.fromkeys(positions))
        mark = self.file.options.decimal or columns.decimal_mark(rows, used, self._dates)
        self.reading.decimal = mark
        read = {k: columns.read_numbers(rows, k, mark or ".") for k in used}
        return np.stack([read[k] for k in positions], axis=1)

    def summary(self) -> list[str]:
        rows, reading, line = self._rows, self.reading, self._header_line
        place = f"sheet {reading.sheet!r} of " * bool(reading.sheet) + self.file.path
        span = ordering.span(rows, in_order=bool(self._order))
        details = [f"Names are in line {line}" if line else "There is no row of names"]
        details += [f"data in lines {rows.lines.min()} to {rows.lines.max()}"]
        details += ["numbers have a decimal comma"] * (reading.decimal == ",")
        read = f"Read {len(rows)} rows from {place}{span}{self._order}."
        return [read, "; ".join(details) + ".", *rows.notices]
