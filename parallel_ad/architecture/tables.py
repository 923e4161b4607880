"""A table of samples: its rows, its columns of numbers, and an account of what was understood."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from parallel_ad.architecture import alignment, closing_rows, columns, layouts, ordering, timelines
from parallel_ad.architecture.cells import column_number, is_comment, key, listed
from parallel_ad.architecture.data_files import DataFile
from parallel_ad.architecture.faults import suggestion
from parallel_ad.architecture.rows import Rows, width
from parallel_ad.arrays import Array


class Table:
    """The data rows of a file, oldest first if they are a `series`."""

    def __init__(
        self, file: DataFile, features: Sequence[str], targets: Sequence[str], series: bool
    ) -> None:
        self.file, wanted = file, [*features, *targets]
        layout = layouts.find_layout(file, wanted)
        self._header, self._header_line = layout.header.names, layout.header.line
        order = file.options.order or file.known.order
        self.reading = replace(layout.reading, order=order, rows=file.options.rows)
        first, last = file.options.rows or (0, layout.grid.index[-1])
        body = layout.grid.loc[max(first, layout.header.ends + 1) : last]
        self._rows = rows = Rows(file, body.to_numpy(), body.index.to_numpy())
        filled = (rows.cells != "").any(axis=1)
        empty_lines = rows.lines[~filled]
        aside = [is_comment(row) or row == self._header for row in rows.cells.tolist()]
        rows.keep(filled & ~np.array(aside, bool))
        named = width(self._header)
        if not file.options.rows:
            named = closing_rows.drop_text(rows, named)
        rows.names = self._names(wanted)
        used = set(map(self._position, wanted))
        self._find_time(targets)
        if not file.options.rows:
            closing_rows.drop_totals(rows, used, series)
        by_name = {self._position(name) for name in wanted if not column_number(name)}
        alignment.check_spans(rows, layout, by_name)
        alignment.check_widths(rows, layout, named)
        self._order = ""
        if series:
            ordering.check_gaps(rows, empty_lines)
            self._order = ordering.put_oldest_first(rows, self.reading)
        if rows.timeline and len(rows.timeline.readings) == 1:
            self.reading = replace(self.reading, date_style=next(iter(rows.timeline.readings)))

    def _names(self, wanted: Sequence[str]) -> list[str]:
        count = max(width(self._header), width((self._rows.cells != "").any(axis=0)))
        known = self.file.known.columns
        if self._header_line or not known:
            return [name or f"column {k}" for k, name in enumerate(self._header[:count], 1)]
        # Without names, a file has the columns that were trained on, or just the wanted ones.
        keys, numbers = set(map(key, wanted)), set(map(column_number, wanted))
        only = [name for k, name in enumerate(known, 1) if key(name) in keys or k in numbers]
        if count not in (len(known), len(only)):
            raise self.file.error(
                f"it has no row of names and {count} columns, but the network was trained on "
                f"{listed(known)}. Give all of these, or only {listed(only)}."
            )
        return known if count == len(known) else only

    def _position(self, name: str) -> int:
        names, known, number = self._rows.names, self.file.known.columns, column_number(name)
        found = [k for k, other in enumerate(names) if other == name]
        found = found or [k for k, other in enumerate(names) if key(other) == key(name)]
        if len(found) > 1:
            raise self.file.error(
                f"{len(found)} columns are named {name!r}. Rename one, or give its number: "
                f"{' or '.join(str(k + 1) for k in found)}."
            )
        if found:
            return found[0]
        if name not in known and 0 < number <= len(known or names):
            # A number stands for the column that had it in training, which may have moved.
            return number - 1 if known in ([], names) else self._position(known[number - 1])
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
        rows, options, known = self._rows, self.file.options, self.file.known
        given = options.time or (known.time if set(known.time or ()) <= set(rows.names) else None)
        chosen = [self._position(name) for name in given or ()]
        # What is learnt may look like a time, but does not order the rows.
        learnt = [rows.names[self._position(name)] for name in targets] or known.targets
        others = [k for k, name in enumerate(rows.names) if name not in learnt]
        cells = {k: rows.column(k) for k in chosen or others}
        form = options.date_format or known.date_format
        found = timelines.candidates(rows.names, cells, form, certain=bool(given))
        self._dates = {t.columns[0] for t in found if t.is_calendar}
        if options.date_format:
            found = [t for t in found if options.date_format in t.readings or t.is_cyclic]
        rows.timeline = timelines.combine(rows.names, cells, found, certain=bool(given))
        if not rows.timeline and (options.time or options.date_format):
            raise self.file.error(
                f"{listed(given) if given else 'the table'} has no dates that can be read. Give "
                "a --date-format that fits, such as %d/%m/%Y, or --order."
            )
        time = [rows.names[k] for k in chosen] or None
        self.reading = replace(
            self.reading, time=time, date_format=form, columns=rows.names, targets=learnt
        )

    def features(self, targets: Sequence[str], count: int | None = None) -> list[str]:
        unnamed = [k for k, name in enumerate(self._header) if self._header_line and not name]
        ruled_out = dict.fromkeys(unnamed, "no name") | dict.fromkeys(self._dates, "dates")
        besides = set(map(self._position, targets))
        chosen = columns.choose_features(self._rows, besides, ruled_out, count)
        return [self._rows.names[k] for k in chosen]

    def numbers(self, names: Sequence[str]) -> Array:
        """(rows, names). One decimal mark holds for all of them."""
        rows, positions = self._rows, [self._position(name) for name in names]
        used = list(dict.fromkeys(positions))
        mark = self.file.options.decimal
        mark = mark or columns.decimal_mark(rows, used, self._dates, self.reading)
        read = {k: columns.read_numbers(rows, k, mark or ".") for k in used}
        units = {rows.names[k]: unit for k, (_, unit) in read.items()}
        self.reading = replace(self.reading, decimal=mark, units=units)
        return np.stack([read[k][0] for k in positions], axis=1)

    def summary(self) -> list[str]:
        rows, reading, line = self._rows, self.reading, self._header_line
        place = f"sheet {reading.sheet!r} of " * bool(reading.sheet) + self.file.path
        span = ordering.span(rows, in_order=bool(self._order))
        details = [f"Names are in line {line}" if line else "There is no row of names"]
        details += [f"data in lines {rows.lines.min()} to {rows.lines.max()}"]
        details += ["numbers have a decimal comma"] * (reading.decimal == ",")
        read = f"Read {len(rows)} rows from {place}{span}{self._order}."
        return [read, "; ".join(details) + ".", *rows.notices]
