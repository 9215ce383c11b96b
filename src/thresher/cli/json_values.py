"""The values in JSON text, read one at a time: those of one array, or one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from thresher.core.codec import MAX_BODY
from thresher.core.codec.fitting import PARSER
from thresher.core.errors import MessageError
from thresher.core.written import check_text, not_json, too_large

BLOCK = 2**16

_SPACE = re.compile(r"[ \t\n]*")


class JsonValues:
    decimal: str | None = "."

    def __init__(self, start: str, line: int, text: TextIO, is_array: bool) -> None:
        """`start` is what has been read of `text` already, on that `line`."""
        self._text = text
        self._line = line
        self._item = int(is_array)  # 0 outside an array
        self._buffer, self._at, self._inner = start, 0, 0

    @property
    def place(self) -> str:
        return f"line {self._line}" + (f", item {self._item}" if self._item else "")

    def __iter__(self) -> Iterator[Any]:
        if self._item:
            yield from self._items()
        while self._next():
            yield self._value()

    def _items(self) -> Iterator[Any]:
        self._next()
        self._at += 1
        more = self._next() != "]"
        while more:
            if not self._next():
                raise MessageError("the array is cut short")
            yield self._value()
            self._item += 1
            mark = self._next()
            if more := mark == ",":
                self._at += 1
            elif mark != "]":
                raise MessageError("expected a comma or ]" if mark else "the array is cut short")
        self._item = 0
        self._at += 1
        if self._next():
            raise MessageError("text follows the array. Give one array, or objects with no array")

    def _next(self) -> str:
        """The next character that is no white space, or none at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_on():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = PARSER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # Is the rest of it just not read yet?
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 10
                if cut and len(self._buffer) - self._at > MAX_BODY:
                    raise too_large() from None
                if not (cut and self._read_on()):
                    raise not_json(error) from None
            except (ValueError, RecursionError) as error:
                raise not_json(error) from None
            else:
                # A number may go on in the next block, as after "1e+".
                if end < len(self._buffer) - 2 or not self._read_on():
                    break
        check_text(self._buffer[self._at : end])
        # Its own lines are counted once it has been published, so that an error names its first.
        self._at, self._inner = end, self._buffer.count("\n", self._at, end)
        return value

    def _advance(self, end: int) -> None:
        self._line += self._inner + self._buffer.count("\n", self._at, end)
        self._at, self._inner = end, 0

    def _read_on(self) -> bool:
        held = self._buffer[self._at :]
        if block := self._text.read(max(BLOCK, min(len(held), MAX_BODY - len(held)))):
            self._buffer, self._at = held + block, 0
        return bool(block)
