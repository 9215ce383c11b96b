"""Messages to JSON and back. A message is stored only if it comes back equal."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from typing import Any

import msgspec

from thresher.core.errors import ConfigError, MessageError, error_text

MAX_BODY = 32 * 2**20
MAX_HEADERS = 64 * 2**10
MAX_DEPTH = 128

_NOT_BRACKETS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')
_decode_headers = msgspec.json.Decoder(dict[str, str]).decode


class Codec:
    """Encodes and decodes one message class."""

    def __init__(self, cls: type) -> None:
        self.name = cls.__name__
        self._encode: Callable[[Any], bytes]
        self.decode: Callable[[bytes], Any]
        if _is_pydantic(cls):
            self._encode = _dump_model
            self.decode = cls.model_validate_json  # type: ignore[attr-defined]
        elif _field_names(cls) is not None:
            self._encode = msgspec.json.Encoder(enc_hook=_encode_nested).encode
            try:
                self.decode = msgspec.json.Decoder(cls, dec_hook=_decode_nested).decode
            except (TypeError, NameError) as error:
                raise ConfigError(
                    f"{self.name} cannot be a message: {error}. Change the field's annotation."
                ) from None
        else:
            raise ConfigError(
                f"{self.name} cannot be a message. Use a dataclass, a msgspec Struct, an attrs "
                "class or a pydantic model."
            )

    def encode(self, message: Any) -> bytes:
        try:
            body = self._encode(message)
            if len(body) > 2 * MAX_DEPTH:
                self.check_limits(body)
            copy = self.decode(body)
            difference = None if copy == message else _difference(message, copy, self.name)
        except MessageError:
            raise
        except RecursionError:
            raise self._too_deep() from None
        except Exception as error:
            raise MessageError(
                f"This {self.name} cannot be stored: {error_text(error)}. Give each field a value "
                "of its annotated type. JSON has no NaN or infinity; use None."
            ) from error
        if difference:
            raise MessageError(
                f"This {self.name} would reach its handler changed: {difference}. Give the field "
                "a value of its annotated type. JSON has no NaN or infinity; use None."
            )
        return body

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


@cache
def codec_for(cls: type) -> Codec:
    return Codec(cls)


def encode_unchecked(value: Any) -> bytes:
    """JSON for a redacted message, which need not fit its class any more."""
    return msgspec.json.encode(value, enc_hook=_encode_nested)


def encode_headers(headers: Mapping[str, str] | None) -> str | None:
    if not headers:
        return None
    try:
        encoded = msgspec.json.encode(msgspec.convert(headers, dict[str, str]))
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


def _is_pydantic(cls: type) -> bool:
    return hasattr(cls, "model_validate_json")


def _dump_model(model: Any) -> bytes:
    text: str = model.model_dump_json(by_alias=True, round_trip=True, warnings=False)
    return text.encode()


def _encode_nested(value: Any) -> Any:
    if _is_pydantic(type(value)):
        return msgspec.Raw(_dump_model(value))
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


def _decode_nested(cls: Any, value: Any) -> Any:
    return cls.model_validate_json(msgspec.json.encode(value)) if _is_pydantic(cls) else value


def _field_names(cls: Any) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    if _is_pydantic(cls):
        return [*cls.model_fields, "__pydantic_extra__", "__pydantic_private__"]
    return None


def _difference(sent: Any, got: Any, path: str) -> str | None:
    """Name the first field that differs. This also compares classes that have no `__eq__`."""
    if type(sent) is not type(got):
        changed = f"{path} is a {type(sent).__name__} and would come back as {type(got).__name__}"
        return None if sent == got else changed
    if (names := _field_names(type(sent))) is not None:
        pairs = [(getattr(sent, n), getattr(got, n), f"{path}.{n}") for n in names]
    elif isinstance(sent, list | tuple) and len(sent) == len(got):
        pairs = [(value, got[i], f"{path}[{i}]") for i, value in enumerate(sent)]
    elif isinstance(sent, dict) and sent.keys() == got.keys():
        pairs = [(value, got[key], f"{path}[{key!r}]") for key, value in sent.items()]
    else:
        return None if sent == got else f"{path} would come back with another value"
    return next(filter(None, (_difference(*pair) for pair in pairs)), None)
