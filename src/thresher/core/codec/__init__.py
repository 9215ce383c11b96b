"""Messages to JSON and back. A message is stored only if it comes back equal.

Most classes are one call of msgspec each way. One that is or holds a pydantic class, or an attrs
class with rules that msgspec would pass over, has several forms. It is stored in the first that
comes back equal, with a note of which. A body with no note is read by msgspec, or by the model.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import msgspec

from thresher.core.codec import causes, classes, notes, reading, writing
from thresher.core.codec.notes import BLANK, Note
from thresher.core.errors import ConfigError, MessageError, ThresherError, error_text

MAX_BODY = 32 * 2**20
MAX_HEADERS = 64 * 2**10
MAX_DEPTH = 128

_NOT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')
_decode_headers = msgspec.json.Decoder(dict[str, str]).decode


class Codec:
    """Encodes and decodes one message class.

    `encode` and `decode` serve the store. `export`, `read` and `keep` serve other programs.
    """

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._class = classes.origin(annotation)
        self.name: str = self._class.__name__
        self.is_object = classes.is_object(self._class)
        try:
            self._prepare()
        except (TypeError, NameError) as error:
            raise ConfigError(
                f"{self.name} cannot be a message: {error}. Change the field's annotation."
            ) from None

    def _prepare(self) -> None:
        self.decode: Callable[[bytes], Any] = reading.by_msgspec(self.annotation)
        self._encode, self._read = writing.by_msgspec, self.decode

    def encode(self, message: Any) -> bytes:
        try:
            body = self._encode(message)
            if len(body) > 2 * MAX_DEPTH:
                self.check_limits(body)
            if (copy := self.decode(body)) == message:
                return body
            self._compare(message, copy)
        except MessageError:
            raise
        except Exception as error:
            raise self._refusal(message, error) from error
        return body

    def export(self, message: Any) -> bytes:
        """JSON for another program, which has no use for a note."""
        return self.encode(message)

    def read(self, record: bytes) -> Any:
        """The message in another program's JSON, by all of its class's rules."""
        try:
            return self._read(record)
        except msgspec.DecodeError as error:
            if "malformed" in str(error) and (constant := causes.constant_in(record)):
                raise type(error)(f"JSON has no {constant}. Write null in its place") from None
            raise

    def keep(self, record: bytes, message: Any) -> bytes:
        """The body to store for what `read` made of a record, so that each call gets one value."""
        if len(record) > 2 * MAX_DEPTH:
            self.check_limits(record)
        if self._invents:
            for store in (partial(self._filled, record), self.encode):
                with suppress(Exception):
                    return store(message)
        return record

    # Each of these waits for its first use, because a model may name one that is defined later.
    @cached_property
    def _reached(self) -> list[type]:
        return classes.reached(self.annotation)

    @cached_property
    def _invents(self) -> bool:
        return any(map(classes.invents, self._reached))

    def _filled(self, record: bytes, message: Any) -> bytes:
        body = writing.fill(record, self._encode(message))
        self.check_limits(body)
        self._compare(message, self.decode(body))
        return body

    def _compare(self, message: Any, copy: Any) -> None:
        if copy != message and (difference := causes.difference(message, copy, self.name)):
            raise MessageError(f"This {self.name} would reach its handler changed: {difference}.")

    def _refusal(self, message: Any, error: Exception) -> MessageError:
        if isinstance(error, RecursionError) or "Circular reference" in error_text(error):
            return self._too_deep()
        cause = causes.failure(message, error, self.name)
        return MessageError(f"This {self.name} cannot be stored: {cause}.")

    def check_limits(self, body: bytes) -> None:
        if len(body) > MAX_BODY:
            raise MessageError(
                f"This {self.name} is too large: {len(body):,} bytes, over the limit of "
                f"{MAX_BODY >> 20} MiB. Keep the data elsewhere and publish a reference to it."
            )
        if body.count(b"[") + body.count(b"{") > MAX_DEPTH:
            steps = (1 if bracket in b"[{" else -1 for bracket in _NOT_BRACKETS.sub(b"", body))
            if max(accumulate(steps), default=0) > MAX_DEPTH:
                raise self._too_deep()

    def _too_deep(self) -> MessageError:
        return MessageError(
            f"This {self.name} is nested more than {MAX_DEPTH} levels deep, or contains itself. "
            "Flatten it."
        )


class _Form(NamedTuple):
    write: Callable[[Any], bytes]
    note: Note


class _MixedCodec(Codec):
    """For a class that msgspec cannot handle alone."""

    def _prepare(self) -> None:
        self.decode, self._read = self._decode_noted, self._read_record
        self._encode = writing.by_msgspec
        self._unnoted: reading.Read | None = None
        if classes.is_model(self._class):
            self._encode, self._unnoted = writing.dump_model, self._class.model_validate_json
            return
        with suppress(TypeError, NameError, NotImplementedError):
            self._unnoted = reading.by_msgspec(self.annotation)
        if self._unnoted is None:
            reading.by_own_rules(self.annotation, False, False)  # to refuse a bad annotation now

    def encode(self, message: Any) -> bytes:
        errors = []
        for write, note in self._forms:
            try:
                body = write(message)
                if len(body) > 2 * MAX_DEPTH:
                    self.check_limits(body)
                return self._noted(body, note, message)
            except Exception as error:
                errors.append((not note.own, error))
        _, first = min(errors, key=lambda pair: pair[0])  # msgspec's may be its own shortcoming
        if isinstance(first, MessageError):
            raise first
        raise self._refusal(message, first) from first

    def export(self, message: Any) -> bytes:
        if self._unnoted:
            with suppress(Exception):
                body = self._encode(message)
                self.check_limits(body)
                self._compare(message, self._unnoted(body))
                return body
        self.encode(message)
        return writing.by_own_rules(message)

    def keep(self, record: bytes, message: Any) -> bytes:
        body = super().keep(record, message)
        return notes.attach(record, self._record_note) if body is record else body

    @cached_property
    def _forms(self) -> list[_Form]:
        reached = self._reached
        has_pydantic = any(map(classes.is_pydantic, reached))
        has_converter = any(f.converter for cls in reached for f in classes.fields(cls))
        # A default need not be a valid value, as in `name: str = None`. So it may be left out.
        sparse = [False, True] if has_pydantic else [False]
        by_name = [True, False] if has_pydantic and classes.pydantic_reads_names() else [False]
        convert = [False, True] if has_converter else [False]
        own = [
            _Form(partial(writing.by_own_rules, by_name=n, sparse=s), Note(True, n, c))
            for s, n, c in product(sparse, by_name, convert)
        ]
        unnoted = [_Form(self._encode, BLANK)] if self._unnoted else []
        return own + unnoted if self._has_pydantic_dataclass else unnoted + own

    @cached_property
    def _has_pydantic_dataclass(self) -> bool:
        is_model = classes.is_model(self._class)  # which reads all that it holds
        return not is_model and any(map(classes.is_pydantic_dataclass, self._reached))

    @cached_property
    def _record_note(self) -> Note:
        if classes.is_model(self._class):
            own = bool(classes.strangers(self._class))
        else:
            own = not self._unnoted or any(
                classes.is_misread(cls) or (classes.is_model(cls) and classes.strangers(cls))
                for cls in self._reached
            )
        return Note(own=own, convert=own)

    def _read_record(self, record: bytes) -> Any:
        return self._decode_as(record, self._record_note)

    def _filled(self, record: bytes, message: Any) -> bytes:
        write = writing.by_own_rules if self._record_note.own else self._encode
        return self._noted(writing.fill(record, write(message)), self._record_note, message)

    def _noted(self, body: bytes, note: Note, message: Any) -> bytes:
        copy = self._decode_as(body, note)
        self._compare(message, copy)
        if fields_set := notes.fields_set(message, copy):
            note = Note(note.own, note.by_name, note.convert, fields_set)
        noted = notes.attach(body, note)
        if len(noted) > MAX_BODY:
            self.check_limits(noted)
        return noted

    def _decode_noted(self, stored: bytes) -> Any:
        body, note = notes.detach(bytes(stored))
        message = self._decode_as(body, note)
        if note.set:
            notes.restore_fields_set(message, note.set)
        return message

    def _decode_as(self, body: bytes, note: Note) -> Any:
        if note.own or not self._unnoted:
            return reading.by_own_rules(self.annotation, note.by_name, note.convert)(body)
        message = self._unnoted(body)
        if self._has_pydantic_dataclass and any(map(_is_field_info, _values(message))):
            return reading.by_own_rules(self.annotation, True, False)(body)
        return message


def _is_field_info(value: Any) -> bool:
    """msgspec takes `Field(...)` for the default of a field that a body lacks."""
    return type(value).__name__ == "FieldInfo"


def _values(value: Any) -> Iterator[Any]:
    yield value
    for part in classes.parts(value).values():
        yield from _values(part)


@cache
def codec_for(annotation: Any) -> Codec:
    """The codec of a class, or of a generic one with its arguments."""
    cls = classes.origin(annotation)
    if not classes.has_fields(cls):
        raise ConfigError(
            f"{cls.__name__} cannot be a message. Use a dataclass, a msgspec Struct, an attrs "
            "class or a pydantic model."
        )
    mixed = any(classes.is_model(c) or classes.is_misread(c) for c in classes.reached(annotation))
    return (_MixedCodec if mixed else Codec)(annotation)


def encode_unchecked(value: Any) -> bytes:
    """JSON for a redacted message, which need not fit its class any more."""
    cls: Any = type(value)
    with suppress(ThresherError):
        return codec_for(cls).encode(value)
    return writing.by_own_rules(value)


def encode_headers(headers: Mapping[str, str] | None) -> str | None:
    if not headers:
        return None
    try:
        encoded = writing.by_msgspec(msgspec.convert(headers, dict[str, str]))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MessageError(f"headers must map str to str: {error}.") from None
    if len(encoded) > MAX_HEADERS:
        raise MessageError(
            f"The headers take {len(encoded):,} bytes, over the limit of {MAX_HEADERS >> 10} KiB. "
            "Move the data into the message."
        )
    return encoded.decode()


def decode_headers(text: str | None) -> dict[str, str]:
    return _decode_headers(text) if text else {}
