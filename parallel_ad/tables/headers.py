"""Finds the line that names the columns.

A wanted name may also occur in a title, a comment or the data. So a line that has it is the header
only if it fits the rows below it, and no other such line puts the name in another column.
"""

import re
from collections.abc import Sequence
from statistics import mode

import numpy as np

from parallel_ad.tables import numerals
from parallel_ad.tables.cells import column_number, is_comment, is_missing, is_value, key, width
from parallel_ad.tables.grids import Grid

_ROWS_JUDGED = 100
# np.savetxt writes the names as a comment.
_COMMENT_MARK = re.compile(r"(#+|%+|//)(\s|$)|#(?=[^\W\d_]+ )")
# Signs of prose, in a line whose cells are joined by tabs.
_PROSE = re.compile(
    r"(?i:\b(the|these|this|are|was|were|comes?|follows?|sind|sont)\b|\sis\s)"
    r"|(^|\t)(of|and|for|with|by|und|ist|les)(\t|$)"
    r"|^[^\t]*:( [^\t]*)?\t"  # Source: a gauge
    r"|\t.*\t[a-z ]+[.:!]$"
    r"|^[A-Z][a-z]+(\t[a-z]{3,})(\t[a-z]{3,})(\s[a-z]{3,})+$"  # Monthly mean river level
)
_PROSE_IN_COMMENT = re.compile(
    r"(^|\t)[-=:](\t|$)"  # level = height above zero
    r"|(?i:^(col(umn)?)?\d+[.:)]?(\t(?!(col(umn)?)?\d+[.:)]?(\t|$))[^\t]*)+$)"  # col4 level in mm
    r"|^[A-Z][a-z]+(\t[a-z]{3,}){2}$"
)


class Header:
    """The header among the `top` rows of a file. A workbook has no `separator`."""

    def __init__(
        self, top: Grid, separator: str | None, wanted: Sequence[str], line: int | None
    ) -> None:
        self._separator, self._count = separator, max(map(len, top.values()))
        self._rows = {k: self._padded(row) for k, row in top.items() if any(row)}
        self._names = {k: self._padded(self._as_names(row)) for k, row in self._rows.items()}
        #: Why the line that has the wanted names cannot be trusted.
        self.doubt = ""
        #: The data come after this line, which is the header or else a title.
        self.ends = 0
        #: 0 if there is no header.
        self.line = self._find(wanted) if line is None else line
        self.ends = self.ends or self.line
        self.names = self._names.get(self.line, [])
        self.matches = len(_places(self.names, wanted))

    def _find(self, wanted: Sequence[str]) -> int:
        above, first = self._start_of_values()
        # A wanted number may be a column's position, and may well occur among the data.
        words = [name for name in wanted if not numerals.marks(name)]
        positions = all(0 < column_number(name) <= self._count for name in wanted)
        found = {
            line: _places(names, wanted if line in (above, first) else words)
            for line, names in self._names.items()
            if words or not positions or (line == above and not self._objection(line))
        }
        if most := max(map(len, found.values()), default=0):
            return self._choose({line: at for line, at in found.items() if len(at) == most})
        self.ends = above
        return 0 if above and self._objection(above) else above

    def _choose(self, found: dict[int, dict[str, int]]) -> int:
        """One of the lines that have the wanted names, given with the names' positions."""
        # Of a header that is repeated, only the first line counts.
        lines = sorted({tuple(self._names[line]): line for line in reversed(found)}.values())
        names = ", ".join(map(repr, found[lines[0]]))
        if not (fitting := [line for line in lines if not self._objection(line)]):
            line = max(lines, key=lambda line: width(self._names[line]))
            self.doubt = (
                f"line {line} has {names}, but does not seem to name the columns: "
                f"{self._objection(line)}. Give the column's number instead, or --header-row."
            )
            return 0
        usual = {k: mode(self._below(k).values() or [0]) for k in fitting}
        whole = [k for k in fitting if width(self._names[k]) >= usual[k]]
        line, *others = whole or fitting
        if rival := next((other for other in others if found[other] != found[line]), 0):
            self.doubt = (
                f"lines {line} and {rival} both have {names}, in different columns. Give "
                "--header-row, and --rows if there are several tables."
            )
        # If a narrower table with these names comes first, its rows must not be skipped as titles.
        between = (row for k, row in self._rows.items() if fitting[0] < k < line)
        return fitting[0] if any(is_value(row[0]) for row in between) else line

    def _padded(self, row: list[str]) -> list[str]:
        return row + [""] * (self._count - len(row))

    def _is_remark(self, row: list[str]) -> bool:
        """Whether a comment mark comes first. In `#,name` and `% change,name`, a name does."""
        if self._separator == " ":
            return bool(row[0].startswith("#") or _COMMENT_MARK.match(row[0])) and any(row[1:])
        return row[0].startswith("#") and row[0] != "#"

    def _as_names(self, row: list[str]) -> list[str]:
        for mark in (_COMMENT_MARK, "(?i)(columns|fields): *") if self._is_remark(row) else ():
            first = re.sub(mark, "", row[0], count=1).strip()
            row = [first, *row[1:]] if first or self._separator != " " else row[1:]
        return row

    def _below(self, line: int) -> dict[int, int]:
        """The widths of the next rows that have values, by line."""
        rows = [(k, row) for k, row in self._rows.items() if k > line and not is_comment(row)]
        return {k: width(row) for k, row in rows[:_ROWS_JUDGED] if any(map(is_value, row))}

    def _objection(self, line: int) -> str:
        """Why this line cannot be the header, or "" if it can."""
        if not (below := self._below(line)):
            return ""
        count, usual = width(self._names[line]), mode(below.values())
        spaced = self._separator == " "
        mismatch = f"it has {count} words or cells, and the rows below have {usual}"
        remark = self._is_remark(self._rows[line])
        # Only a comment, or a line that is split at spaces, can be prose that looks like names.
        if self._separator is None or not (remark or spaced):
            return mismatch if self._separator is None and count == 1 < usual else ""
        # Under `#id,name,note`, the last column may well be empty.
        has_words = spaced or " " in self._rows[line][0]
        if count < usual or (has_words and count not in below.values()):
            return mismatch
        text = "\t".join(self._names[line][:count])
        if _PROSE.search(text) or (remark and _PROSE_IN_COMMENT.search(text)):
            return "it reads as a sentence"
        for k, names in self._names.items():
            if remark and line < k < min(below) and any(map(str.isalpha, "".join(names))):
                prose = width(names) != count or _PROSE.search("\t".join(names[:count]))
                if (spaced and prose) if self._is_remark(self._rows[k]) else width(names) == count:
                    return f"it is a comment, and line {k} has words too"
        return ""

    def _start_of_values(self) -> tuple[int, int]:
        """The line that stands over the values as a header would, or 0, and their first line."""
        lines = [k for k, row in self._rows.items() if not is_comment(row)][:_ROWS_JUDGED]
        if not lines:
            return 0, 0
        cells = np.array([self._rows[line] for line in lines], object)
        filled = np.vectorize(is_value)(cells)
        numeric = 2 * filled.sum(axis=0) >= max(1, filled.any(axis=1).sum())
        first = int(np.argmax(2 * filled[:, numeric].sum(axis=1) > numeric.sum()))
        # The rows just above belong to the data if they have a value and lack only missing ones.
        gappy = (filled | np.vectorize(is_missing)(cells))[:, numeric].all(axis=1)
        while first and gappy[first - 1] and filled[first - 1, numeric].any():
            first -= 1
        start = lines[first]
        counts = {k: sum(map(bool, names)) for k, names in self._names.items() if k < start}
        line = max(
            counts, key=lambda k: (counts[k] > 1 and not self._objection(k), counts[k]), default=0
        )
        named = counts.get(line, 0)
        if named > (numeric.sum() > 1) and 2 * named >= sum(cells[first] != ""):
            return line, start
        below = self._rows[lines[min(first + 1, len(lines) - 1)]]
        return (start if _numbers_its_columns(self._rows[start], below) else 0), start


def _places(names: list[str], wanted: Sequence[str]) -> dict[str, int]:
    keys = list(map(key, names))
    return {name: keys.index(key(name)) for name in wanted if key(name) in keys}


def _numbers_its_columns(row: list[str], below: list[str]) -> bool:
    """Whether the row is a header such as `,0,1,2` or `Country,2024,2025,2026`."""
    labels = list(filter(numerals.marks, row))
    if len(labels) < 2 or not all(map(str.isdecimal, labels)):
        return row[:2] == ["", "0"] and len(labels) == 1
    numbers, alike = numerals.values(labels), all(map(str.isdecimal, filter(numerals.marks, below)))
    counts_up = all(np.diff(numbers) == 1) and (numbers[0] == 0 or 1800 < numbers[0] < 2100)
    return counts_up and (len(labels) > 2 or not alike)
