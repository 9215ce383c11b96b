"""The rows of CSV or TSV text, read one at a time, each as an object with a class's keys."""

import csv
import re
from collections.abc import Iterator
from typing import Any, TextIO

from thresher.core.codec import MAX_BODY, Codec, shapes
from thresher.core.codec.fitting import UnknownKey, shown
from thresher.core.display import counted
from thresher.core.errors import MessageError
from thresher.core.written import check_text, too_large


class TableRows:
    def __init__(
        self, start: str, line: int, text: TextIO, codec: Codec, ignore_unknown: bool
    ) -> None:
        """`start` is what has been read of `text` already, on that `line`."""
        self._start, self._text = start, text
        self._line, self._lines_before = line, line - 1
        self._name, self._keys = codec.name, shapes.json_keys(codec.annotation)
        self._keeps_extras = shapes.keeps_extras(codec.annotation)
        self._ignore_unknown = ignore_unknown
        self._room = MAX_BODY  # of the row that is being read
        unquoted = re.sub(r'"[^"]*"', '""', start)
        self._delimiter = max(",;\t|", key=unquoted.count)
        self._spaced = f"{self._delimiter} " in unquoted
        # Spreadsheets save with semicolons where the comma is the decimal mark, but not only there.
        self.decimal = None if self._delimiter == ";" else "."

    @property
    def place(self) -> str:
        return f"line {self._line}"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = self._rows()
        header = [title.strip() for title in next(rows, [])]
        columns = self._columns(header)
        blanks = self._blanks(columns)
        for row in rows:
            if len(row) != len(header):
                raise MessageError(
                    f"it has {counted(len(row), 'cell')}, and the header has {len(header)}. Give "
                    f"it a cell for each column, and quote a cell that holds {self._delimiter!r}"
                )
            found = dict(blanks)
            for number, (key, cell) in enumerate(zip(columns, row, strict=True)):
                if cell and key:
                    found[key] = cell
                elif cell.strip() and not self._ignore_unknown:
                    raise MessageError(f"column {number + 1} has a value but no name. Name it")
            yield found

    def _rows(self) -> Iterator[list[str]]:
        csv.field_size_limit(MAX_BODY)
        reader = csv.reader(
            self._lines(), delimiter=self._delimiter, skipinitialspace=self._spaced, strict=True
        )
        try:
            for row in reader:
                if any(map(str.strip, row)):
                    yield row
                self._line, self._room = self._lines_before + reader.line_num + 1, MAX_BODY
        except csv.Error as error:
            raise MessageError(
                f"it is not CSV: {error}. Close each quoted cell, and double the quotes inside it"
            ) from None

    def _lines(self) -> Iterator[str]:
        line = self._start
        if not line.endswith("\n"):
            line += self._text.readline(MAX_BODY)
        while line:
            self._room -= len(line)
            if self._room < 0:
                raise too_large()
            check_text(line)
            yield line
            line = self._text.readline(self._room + 1)

    def _columns(self, header: list[str]) -> list[str | None]:
        """Each column's key, or None if it is passed over."""
        columns = [self._key(title) if title else None for title in header]
        if header and not any(columns):
            raise MessageError(
                f"it is neither JSON nor a header with {self._name}'s fields, which are "
                f"{', '.join(self._keys or ())}. Begin the file with the header or the first object"
            )
        for title, key in zip(header, columns, strict=True):
            if title and not key and not self._ignore_unknown:
                raise UnknownKey(self._name, title, self._keys or ())
        seen = set()
        for key in filter(None, columns):
            if key in seen:
                raise MessageError(f"two columns stand for {shown(key)}. Remove one")
            seen.add(key)
        return columns

    def _key(self, title: str) -> str | None:
        if self._keys is None or title in self._keys:
            return title
        plain = _plain(title)
        # Several names may be those of one field.
        alike = [*{id(k): name for name, k in self._keys.items() if _plain(name) == plain}.values()]
        if len(alike) > 1:
            raise MessageError(
                f"the column {shown(title)} could be {' or '.join(alike)}. Say which"
            )
        return alike[0] if alike else title if self._keeps_extras else None

    def _blanks(self, columns: list[str | None]) -> dict[str, Any]:
        """What an empty cell gives a field that has no default to take."""
        return {
            name: None if type(None) in shapes.members(key.annotation) else ""
            for name, key in (self._keys or {}).items()
            if key.required and name in columns
        }


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
