"""Reads CSV and TSV files as people save them, into columns of text or of numbers."""

import csv
import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trainer.core.errors import DataError, suggest
from trainer.data import reading

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_LARGEST = float(np.finfo(np.float32).max)
# With a unit, a currency or a slip of the finger, a number is still not a category.
_NUMBER_LIKE = re.compile(r"^\W*\d|\s[-+]?\d[\d.,]*$")
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


def _number_pattern(point: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+|[0-9]*"
    return re.compile(rf"([-+]?)({whole})(?:[{point}]([0-9]*))?([eE][-+]?[0-9]+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The settings of `Table` that decide how a file is read. None means: find out."""

    encoding: str | None
    header_line: int | None
    decimal: str | None
    param_path: Callable[[str], str]


class Sheet:
    """The cells of a file, below the first row that names one of the `wanted` columns."""

    def __init__(self, path: Path, wanted: Sequence[str], dialect: Dialect) -> None:
        self.path, self._dialect = path, dialect
        self._delimiter, self._header_line, header = self._find_header(wanted)
        width = max(index for index, name in enumerate(header) if name) + 1
        self.names = header[:width]
        self.lines: list[int] = []
        # NumPy's strings take a quarter of the memory of Python's.
        rows, blocks = self._body(width), []
        while block := list(itertools.islice(rows, 4096)):
            blocks.append(np.array(block, np.dtypes.StringDType()))
        if not blocks:
            raise DataError(f"{path} has no rows below its header, on line {self._header_line}.")
        self._blocks = blocks
        for index, last in enumerate(blocks[-1][-1]):
            if (
                _TOTAL.fullmatch(last)
                and self._column(index).count(last) == 1 < len(self.lines) - 1
            ):
                raise DataError(f"{path}, line {self.lines[-1]}: a row of totals. Remove it.")

    def data_columns(self) -> list[str]:
        """Returns the names of all columns, less empty ones and row numbers that have none."""
        for index in (index for index, name in enumerate(self.names) if not name):
            cells = self._column(index)
            is_index = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
            if any(cells) and not (index == 0 and is_index):
                raise DataError(
                    f"{self.path}, line {self._header_line}: column {index + 1} has no name. Name "
                    f"it, or list the columns to use in {self._dialect.param_path('features')}."
                )
        return [name for name in self.names if name]

    def find(self, name: str) -> str:
        """Returns how this file spells a column's name."""
        found = [known for known in self.names if known == _clean(name)]
        found = found or [known for known in self.names if _folded(known) == _folded(name)]
        if len(found) != 1:
            hint = "Rename one." if found else suggest(name, filter(None, self.names))
            problem = f"{len(found)} columns named" if found else "no column"
            raise DataError(f"{self.path}, line {self._header_line}: {problem} {name!r}. {hint}")
        return found[0]

    def cells(self, name: str) -> list[str]:
        """Returns a column's text, and refuses an empty cell."""
        cells = self._column(self.names.index(self.find(name)))
        if "" in cells:
            raise self.error(cells.index(""), name, "is empty. Fill it in, or remove the row.")
        return cells

    def has_numbers(self, name: str) -> bool:
        """Tells whether any cell of a column was meant as a number."""
        return any(map(_NUMBER_LIKE.search, self.cells(name)))

    def numbers(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Reads columns as float64. Together they decide which sign is the decimal point."""
        points = self._dialect.decimal or ".,"
        if len(points) > 1 and self._delimiter == ",":
            points = points if any("," in "".join(self.cells(name)) for name in names) else "."
        readings = {p: {name: _parse(self.cells(name), p) for name in names} for p in points}
        failures = {p: sum(np.isnan(v).sum() for v in readings[p].values()) for p in points}
        point = min(points, key=failures.__getitem__)
        path = self._dialect.param_path
        for name, values in readings[point].items():
            if (bad := np.flatnonzero(~(np.abs(values) <= _LARGEST))).size:
                problem = "not a number" if np.isnan(values[bad[0]]) else "too large for float32"
                problem += " with a decimal comma" * (point == ",")
                raise self.error(
                    bad[0],
                    name,
                    f"is {self.cells(name)[bad[0]][:40]!r}, which is {problem}. Fix the cell. "
                    f"If the column holds categories, list it in {path('categorical')}; to leave "
                    f"it out, name it in {path('exclude')}.",
                )
        if len(points) > 1 and not any(failures.values()):
            for name, values in readings["."].items():
                if (differ := np.flatnonzero(values != readings[","][name])).size:
                    raise self.error(
                        differ[0],
                        name,
                        f"is {self.cells(name)[differ[0]]!r}, which could be "
                        f"{values[differ[0]]:.10g} or {readings[','][name][differ[0]]:.10g}. "
                        f"Name the decimal point: {path('decimal')}=. or {path('decimal')}=,",
                    )
        return readings[point]

    def error(self, row: int, name: str, problem: str) -> DataError:
        """Returns an error about one cell, for the caller to raise."""
        return DataError(f"{self.path}, line {self.lines[row]}: column {name!r} {problem}")

    def _column(self, index: int) -> list[str]:
        return [cell for block in self._blocks for cell in block[:, index].tolist()]

    def _body(self, width: int) -> Iterator[list[str]]:
        rows = self._rows(self._lines(), self._delimiter, self._header_line)
        for line, row in itertools.islice(rows, 1, None):
            if len(row) < width or any(row[width:]):
                raise DataError(
                    f"{self.path}, line {line}: the header has {width} cells, and this {len(row)}. "
                    f"Fill in what is missing, or put quotes round a cell with {self._delimiter!r}."
                )
            self.lines.append(line)
            yield row[:width]

    def _lines(self) -> Iterator[str]:
        param = self._dialect.param_path("encoding")
        return reading.read_lines(self.path, self._dialect.encoding, param)

    def _rows(
        self, lines: Iterable[str], delimiter: str, start: int, *, strict: bool = True
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields each row that is not empty, from line `start` on, with the line it begins on."""
        ended = (f"{line}\n" for line in itertools.islice(lines, start - 1, None))
        reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = start
        try:
            for row in reader:
                if any(cells := list(map(_clean, row))):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            if strict:
                raise DataError(
                    f"{self.path}, line {line}: {error}. Is a quote left open, or one inside a "
                    'quoted cell not doubled ("")?'
                ) from None

    def _find_header(self, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
        """Finds the delimiter and the header, as those that give the most names of columns."""
        given = self._dialect.header_line
        head = list(itertools.islice(self._lines(), (given or 0) + _HEADER_WITHIN))
        rows = [
            (delimiter, line, row)
            for delimiter in _DELIMITERS
            for line, row in self._rows(head, delimiter, given or 1, strict=False)
            if given in (None, line)
        ]
        if not rows:
            where = f"line {given} is" if given else "its first lines are"
            raise DataError(f"{self.path} has no header: {where} empty, or over the size limit.")
        folded = set(map(_folded, wanted))

        def score(row: list[str]) -> tuple[bool, int]:
            names = [_folded(cell) for cell in row if cell]
            return not folded.isdisjoint(names), sum(n in folded or n[0].isalpha() for n in names)

        delimiter, line, header = max(rows, key=lambda found: (score(found[2]), -found[1]))
        if not score(header)[0]:
            hint = suggest(wanted[0], (cell[:40] for cell in header if cell))
            raise DataError(f"{self.path}, line {line}: no column {wanted[0]!r}. {hint}")
        for sign, above, row in rows:
            if sign == delimiter and above < line and sum(map(bool, row)) >= max(len(header), 3):
                raise DataError(
                    f"{self.path}, line {above}: a full row above the header on line {line}. To "
                    f"skip what is above, add {self._dialect.param_path('header_line')}={line}."
                )
        # In a file of one column, a comma belongs to a number.
        return delimiter if len(header) > 1 else "\t", line, header


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _folded(name: str) -> str:
    return _clean(name).casefold()


def _parse(cells: list[str], point: str) -> np.ndarray:
    """Returns the number in each cell, or NaN."""
    if re.fullmatch(rf"[0-9eE+\-{point}]*", "".join(cells)):
        try:
            return np.array([float(cell.replace(point, ".")) for cell in cells])
        except ValueError:
            pass
    return np.array([_parse_cell(cell, point) for cell in cells])


def _parse_cell(cell: str, point: str) -> float:
    # Typesetters' minus signs and spaces. NFKC would do this too, but makes 102 of 10².
    cell = re.sub(r"\s", " ", cell).replace("\N{MINUS SIGN}", "-")
    match = _NUMBERS[point].fullmatch(cell)
    if not match or not (match[2] or match[3]):
        return math.nan
    sign, whole, fraction, exponent = match.groups("")
    return float(f"{sign}{re.sub('[^0-9]', '', whole)}.{fraction}{exponent}")
