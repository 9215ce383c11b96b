"""The messages in a file of JSON or CSV, read one at a time."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from thresher.cli.json_values import BLOCK, JsonValues
from thresher.cli.table_rows import TableRows
from thresher.core.codec import Codec
from thresher.core.codec.fitting import UnknownKey
from thresher.core.errors import MessageError
from thresher.core.written import NotText, to_message

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook, such as .xlsx, or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an .xls workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Convert it to JSON Lines or CSV",
}


class MessageFile:
    def __init__(
        self, file: BinaryIO, codec: Codec, encoding: str, decimal: str | None, ignore_unknown: bool
    ) -> None:
        self.count = 0
        self.size = (
            os.path.getsize(file.name) if os.path.isfile(getattr(file, "name", "")) else None
        )
        self._file = file
        self._codec = codec
        self._encoding = encoding
        self._decimal = decimal
        self._ignore_unknown = ignore_unknown
        self._values: JsonValues | TableRows | None = None

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._file.tell() if self.size else 0

    @property
    def place(self) -> str | None:
        """Where the last message read is, once reading has begun."""
        return self._values.place if self._values else None

    def __iter__(self) -> Iterator[Any]:
        try:
            self._values = self._open()
            decimal = self._decimal or self._values.decimal
            for value in self._values:
                yield to_message(value, self._codec, self._ignore_unknown, decimal)
                self.count += 1
        except UnknownKey as error:
            if self._ignore_unknown:
                raise
            raise MessageError(f"{error}. To leave such fields out, use --ignore-unknown") from None
        except (NotText, UnicodeError):
            raise MessageError(
                f"it is not {self._encoding}. Save the file as UTF-8, or name its encoding, as in "
                "--encoding cp1252 or --encoding utf-16"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise MessageError(f"The gzip data is damaged: {error}") from None
        except OSError as error:
            raise MessageError(f"The input cannot be read: {error}") from None

    def _open(self) -> JsonValues | TableRows:
        # Kept on self, because a wrapper that is dropped closes the file.
        self._bytes: Any = io.BufferedReader(self._file)
        if self._bytes.peek(1).startswith(b"\x1f"):  # gzip's first byte, and never text's
            self._bytes = gzip.open(self._bytes)  # noqa: SIM115
        for mark, advice in _OTHER_FORMATS.items():
            if self._bytes.peek(len(mark)).startswith(mark):
                raise MessageError(f"The input is {advice}.")
        # A byte that cannot be decoded is let through here, so that its own line can be named.
        text = self._text = io.TextIOWrapper(self._bytes, self._encoding, "surrogateescape")
        start, line = text.readline(BLOCK).removeprefix("\ufeff"), 1
        while start.isspace():
            line += start.endswith("\n")
            start = text.readline(BLOCK)
        first = start.lstrip()[:1]
        if self._codec.is_object and first not in ("{", "[", ""):
            return TableRows(start, line, text, self._codec, self._ignore_unknown)
        return JsonValues(start, line, text, is_array=self._codec.is_object and first == "[")
