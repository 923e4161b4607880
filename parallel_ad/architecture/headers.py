"""Which line of a file names the columns.

A wanted name may also occur in a title, a comment or the data. So a line that has it is the header
only if it fits the rows below it, and no other such line puts the name elsewhere.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parallel_ad.architecture import numerals
from parallel_ad.architecture.cells import (
    column_number,
    is_comment,
    is_missing,
    is_value,
    key,
    listed,
)
from parallel_ad.architecture.rows import width

_ROWS_JUDGED = 100
# np.savetxt writes the names as a comment.
_COMMENT_MARK = re.compile(r"(#+|%+|//)(\s|$)|#(?=[^\W\d_]+ )")
_NAMES_FOLLOW = re.compile(r"(columns|fields): *", re.I)
# A sentence has these, and a list of names has not. The second kind may be part of a name.
_SENTENCE_WORDS = re.compile(r"\b(the|these|this|are|was|were|comes?|follows?|sind|sont)\b| is ")
_JOINING_WORDS = re.compile(r"of|and|for|with|by|und|ist|les")


@dataclass(frozen=True)
class Header:
    #: The line of the names, and the names. Without them, 0 and empty names.
    line: int
    names: list[str]
    #: The data come after this line: that of the names, or else of a title.
    ends: int
    #: How many of the wanted names it has.
    matches: int = 0
    #: Why the line that has the wanted names cannot be trusted.
    doubt: str = ""


class Top:
    """The first rows of a file, by line. A workbook has no `separator`."""

    def __init__(self, rows: dict[int, list[str]], separator: str | None) -> None:
        self._rows = {line: row for line, row in rows.items() if any(row)}
        self._separator, self._count = separator, max(map(len, rows.values()), default=0)
        self._names = {line: self._as_names(row) for line, row in self._rows.items()}

    def at(self, line: int, wanted: Sequence[str]) -> Header:
        if not line:
            return Header(0, [""] * self._count, 0)
        return Header(line, self._names[line], line, len(self._places(line, wanted)))

    def header(self, wanted: Sequence[str]) -> Header:
        above, first = self._start_of_values()
        # A number may be a column's position, and may well occur among the data.
        words = [name for name in wanted if not numerals.numeral(name)]
        positions = all(0 < column_number(name) <= self._count for name in wanted)
        found = {
            line: self._places(line, wanted if line in (above, first) else words)
            for line in self._names
            if words or not positions or (line == above and not self._misfit(line))
        }
        if most := max(map(len, found.values()), default=0):
            return self._among({k: v for k, v in found.items() if len(v) == most}, wanted)
        if above and self._misfit(above):
            return Header(0, [""] * self._count, ends=above)
        return self.at(above, wanted)

    def _among(self, found: dict[int, dict[str, int]], wanted: Sequence[str]) -> Header:
        # A header that is repeated has the same merits each time.
        lines = list({tuple(self._names[line]): line for line in reversed(found)}.values())
        misfits = {line: self._misfit(line) for line in sorted(lines)}
        if not (fitting := [line for line, misfit in misfits.items() if not misfit]):
            line = max(misfits, key=lambda line: width(self._names[line]))
            doubt = (
                f"line {line} has {listed(list(found[line]))}, but does not seem to name the "
                f"columns: {misfits[line]}. Give the column's number instead, or --header-row."
            )
            return Header(0, [""] * self._count, 0, doubt=doubt)
        whole = [line for line in fitting if width(self._names[line]) >= self._usual_width(line)]
        line, *others = whole or fitting
        header = self.at(line, wanted)
        if rival := next((other for other in others if found[other] != found[line]), 0):
            doubt = (
                f"lines {line} and {rival} both have {listed(list(found[line]))}, in different "
                "columns. Give --header-row, and --rows if there are several tables."
            )
            return Header(line, header.names, line, header.matches, doubt)
        # A narrower table above this one has rows too, which must not be lost.
        between = (row for k, row in self._rows.items() if fitting[0] < k < line)
        return self.at(fitting[0], wanted) if any(is_value(row[0]) for row in between) else header

    def _places(self, line: int, wanted: Sequence[str]) -> dict[str, int]:
        keys = list(map(key, self._names[line]))
        return {name: keys.index(key(name)) for name in wanted if key(name) in keys}

    def _as_names(self, row: list[str]) -> list[str]:
        if not self._is_remark(row):
            return row
        names = [_COMMENT_MARK.sub("", row[0], count=1).strip(), *row[1:]]
        if self._separator == " " and not names[0]:
            del names[0]
        names[0] = _NAMES_FOLLOW.sub("", names[0], count=1)
        if self._separator == " " and not names[0]:
            del names[0]
        return names + [""] * (len(row) - len(names))

    def _is_remark(self, row: list[str]) -> bool:
        """`#,name` and `% change,name` begin with a column's name."""
        if self._separator == " ":
            return bool(row[0].startswith("#") or _COMMENT_MARK.match(row[0])) and any(row[1:])
        return row[0].startswith("#") and row[0] != "#"

    def _below(self, line: int) -> list[int]:
        """The next lines that have values."""
        lines = [k for k, row in self._rows.items() if k > line and not is_comment(row)]
        return [k for k in lines[:_ROWS_JUDGED] if any(map(is_value, self._rows[k]))]

    def _usual_width(self, line: int) -> int:
        widths = Counter(width(self._rows[k]) for k in self._below(line))
        return max(widths, key=widths.__getitem__, default=0)

    def _misfit(self, line: int) -> str:
        """Why this line is no header, or nothing if it may be one."""
        names, below = self._names[line], self._below(line)
        if not below:
            return ""
        count, usual, remark = (
            width(names),
            self._usual_width(line),
            self._is_remark(self._rows[line]),
        )
        if self._separator is None and count == 1 < usual:
            return f"it has one cell, and the rows below have {usual}"
        # Spaces split any sentence into cells, and a comment is seldom written as a row.
        if self._separator is None or not (remark or self._separator == " "):
            return ""
        # Under `#id,name,note`, the last column may well be empty.
        exact = self._separator == " " or " " in self._rows[line][0]
        if count < usual or (exact and all(width(self._rows[k]) != count for k in below)):
            return f"it has {count} words or cells, and the rows below have {usual}"
        if _is_sentence(names[:count], remark) or (remark and _is_legend(names[:count])):
            return "it reads as a sentence"
        for k in (k for k in self._rows if remark and line < k < below[0]):
            has_words = any(letter.isalpha() for cell in self._names[k] for letter in cell)
            fits = width(self._names[k]) == count
            if not self._is_remark(self._rows[k]):
                if has_words and fits:
                    return f"it is a comment, and line {k} has names too"
            elif (
                has_words
                and self._separator == " "
                and (not fits or _is_sentence(self._names[k][:count], True))
            ):
                return f"the comment goes on in line {k}"
        return ""

    def _start_of_values(self) -> tuple[int, int]:
        """The line that stands over the values as a header would, or 0, and their first line."""
        rows = self._rows
        if not (lines := [line for line in rows if not is_comment(rows[line])][:_ROWS_JUDGED]):
            return 0, 0
        filled = np.array([[is_value(cell) for cell in rows[line]] for line in lines])
        numeric = 2 * filled.sum(axis=0) >= max(1, filled.any(axis=1).sum())
        first = int(np.argmax(2 * filled[:, numeric].sum(axis=1) > numeric.sum()))
        while (
            first
            and filled[first - 1, numeric].any()
            and all(map(is_missing, np.array(rows[lines[first - 1]])[numeric & ~filled[first - 1]]))
        ):
            first -= 1
        start = lines[first]
        above = {line: sum(map(bool, self._names[line])) for line in rows if line < start}
        line = max(
            above,
            key=lambda line: (above[line] > 1 and not self._misfit(line), above[line]),
            default=0,
        )
        if (
            line
            and above[line] > (numeric.sum() > 1)
            and 2 * above[line] >= sum(map(bool, rows[start]))
        ):
            return line, start
        below = rows[lines[min(first + 1, len(lines) - 1)]]
        return (start if _numbers_its_columns(rows[start], below) else 0), start


def _is_sentence(names: list[str], remark: bool) -> bool:
    if _SENTENCE_WORDS.search(" ".join(names).lower()) or any(map(_JOINING_WORDS.fullmatch, names)):
        return True
    if len(names) > 1 and re.search(r":( |$)", names[0]):
        return True
    if len(names) < 3:
        return False
    capitalised = re.fullmatch(r"[A-Z][a-z]+( [a-z]{3,})+", " ".join(names))
    return bool(
        re.fullmatch(r"[a-z ]+[.:!]", names[-1]) or (capitalised and (remark or len(names) > 3))
    )


def _is_legend(names: list[str]) -> bool:
    """As in `level = height above zero` or `col4 level in metres`."""
    numbered = [bool(re.fullmatch(r"(col(umn)?)?\d+[.:)]?", name, re.I)) for name in names]
    return (numbered[0] and not any(numbered[1:]) and len(names) > 1) or bool(
        {"=", "-", ":"} & set(names)
    )


def _numbers_its_columns(row: list[str], below: list[str]) -> bool:
    """As in `,0,1,2` or `Country,2024,2025,2026`."""
    labels = [cell for cell in row if numerals.numeral(cell)]
    if not labels or not all(map(str.isdecimal, labels)):
        return False
    numbers = numerals.values(labels)
    if len(labels) == 1:
        return row[:2] == ["", "0"]
    if not np.all(np.diff(numbers) == 1):
        return False
    alike = all(map(str.isdecimal, filter(numerals.numeral, below)))
    return bool(numbers[0] == 0 or 1800 < numbers[0] < 2100) and (len(labels) > 2 or not alike)
