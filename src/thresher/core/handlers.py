"""`@batch` and `@handler`: a function, and the checked options that say how it is called."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, get_origin, overload

from thresher.core.codec import Codec, codec_for
from thresher.core.errors import ConfigError, DecodeError, error_text
from thresher.core.limits import Limit, check_limits, tightest
from thresher.core.messages import Envelope, Item
from thresher.core.names import check_name
from thresher.core.rules import Probe, Rule, check_rules
from thresher.core.signatures import Need, Signature, TakesList, check_takes, choices, element_of
from thresher.core.times import Duration, seconds

P = ParamSpec("P")
R = TypeVar("R")

KeyFunction = Callable[[Any], object]
Lifespan = Callable[[Any], AbstractAsyncContextManager[Any]]  # it is given the `App`
Batcher = Callable[[list[Envelope[Any]]], Iterable[Item[Any]]]

MAX_MEMBERS = 50_000
DEBOUNCES_PER_WAIT = 10


class HandlerOptions(TypedDict, total=False):
    order_by: KeyFunction | None
    group_by: KeyFunction | None
    probe: Probe
    rules: Iterable[Rule]
    concurrency: int
    timeout: Duration
    give_up_after: Duration
    max_attempts: int | None
    limits: Iterable[Limit]
    weigh: Callable[[Any], float] | None
    name: str | None
    lifespan: Lifespan | None


class BatchOptions(HandlerOptions, total=False):
    size: int
    max_wait: Duration
    max_weight: float | None
    coalesce_by: KeyFunction | None
    version_by: KeyFunction | None
    debounce: Duration | None
    batcher: Batcher | None
    message_type: Any


class Handler(Generic[P, R]):
    """A decorated function. It can still be called as it was written."""

    def __init__(
        self, function: Callable[P, R], options: BatchOptions, names: Mapping[str, Any], many: bool
    ) -> None:
        if not callable(function):
            raise ConfigError("Give options by keyword, as in @thresher.batch(size=500).")
        functools.update_wrapper(self, function, updated=())
        signature = Signature(function, names)
        unnamed = isinstance(function, functools.partial) and not hasattr(function, "__name__")
        if unnamed and not options.get("name"):
            raise ConfigError("A partial has no name of its own for its queue. Give it name=.")
        self.takes_list = many
        self.name = check_name(options.get("name") or signature.name, "handler")
        self.size = check_count(options.get("size", 100 if many else 1), "size", MAX_MEMBERS)
        quiet = options.get("debounce")
        self.debounce = None if quiet is None else seconds(quiet, "debounce", positive=True)
        usual_wait = DEBOUNCES_PER_WAIT * self.debounce if self.debounce else 0.25 if many else 0
        self.max_wait = seconds(options.get("max_wait", usual_wait), "max_wait")
        self.limits = check_limits(options.get("limits") or (), self.name)
        self.weigh = options.get("weigh")
        self.max_weight = options.get("max_weight")
        self.coalesce_by = options.get("coalesce_by")
        self.version_by = options.get("version_by")
        self.order_by = options.get("order_by")
        self.group_by = options.get("group_by")
        self.batcher = options.get("batcher")
        self.probe = options.get("probe") or Probe.bisect()
        self.rules = check_rules(options.get("rules") or ())
        self.concurrency = check_count(options.get("concurrency", 1 if many else 10), "concurrency")
        self.timeout = seconds(options.get("timeout", 600), "timeout", positive=True)
        self.give_up_after = seconds(options.get("give_up_after", timedelta(3)), "give_up_after")
        self.max_attempts = check_max_attempts(options.get("max_attempts"))
        self.lifespan = options.get("lifespan")
        self.key_by = self.coalesce_by or self.order_by
        # A generic class is routed by itself, and decoded by its arguments.
        self.annotations = self._read_classes(signature, options.get("message_type"))
        self.classes = tuple(self.annotations)
        self._set_function(function, signature)
        self._check_options(names)
        self._check_flow_control()
        # No call may be larger than a limit allows in a whole window.
        self.size = int(min(self.size, tightest(self.limits, "items")))
        if (most := tightest(self.limits, "weight")) < (self.max_weight or math.inf):
            self.max_weight = most
        self._set_codecs({cls: codec_for(named) for cls, named in self.annotations.items()})

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<thresher handler {self.name}>"

    def with_function(self, function: Callable[..., Any]) -> "Handler[..., Any]":
        """A stand-in for a test, with the same options. It loads nothing in a lifespan."""
        stand_in = copy.copy(self)
        stand_in.lifespan = None
        stand_in._set_function(function, Signature(function, {}))
        return stand_in

    def with_codec(self, cls: type, codec: Codec) -> "Handler[P, R]":
        """One that reads this class in another way, if it takes the class at all."""
        if cls not in self.codecs:
            return self
        changed = copy.copy(self)
        changed._set_codecs(self.codecs | {cls: codec})
        return changed

    def kind_of(self, cls: type) -> str:
        """What a row records of its class. A star marks the only class that its handler took."""
        return cls.__name__ if len(self.classes) > 1 else f"*{cls.__name__}"

    def _decoder(self, kind: str) -> Callable[[bytes], Any]:
        name = kind.removeprefix("*")
        if name in self._codecs:
            return self._codecs[name].decode
        if name != kind and len(self.classes) == 1:  # the only class has been renamed
            return self.codecs[self.classes[0]].decode
        raise DecodeError(f"{self.name} does not take a {name}. Add the class to its annotation.")

    def decode(self, kind: str, body: bytes) -> Any:
        decode = self._decoder(kind)
        try:
            return decode(body)
        except Exception as error:
            name = kind.removeprefix("*")
            raise DecodeError(f"The body is not a valid {name}: {error_text(error)}") from error

    def _set_codecs(self, codecs: dict[type, Codec]) -> None:
        self.codecs = codecs
        self._codecs = {cls.__name__: codec for cls, codec in codecs.items()}
        if len(self._codecs) < len(codecs):
            raise ConfigError(f"{self.name} takes two classes of the same name. Rename one.")
        # By a row's `kind`. `decode` also knows what to do with a renamed class.
        self.decoders = {self.kind_of(cls): codec.decode for cls, codec in codecs.items()}

    def _set_function(self, function: Callable[..., Any], signature: Signature) -> None:
        if signature.is_generator:
            raise ConfigError(f"{self.name} is a generator, so it would not run. Remove its yield.")
        self.function: Callable[P, R] = function
        self.is_async, self.wraps_async = signature.is_async, signature.wraps_async
        self.needs = signature.needs()
        self.connection = self._read_connection()
        # A handler's own transaction is driven from a thread, on an async connection too.
        self.takes_thread = not self.is_async or bool(self.connection)

    def _read_classes(self, signature: Signature, message_type: Any) -> dict[type, Any]:
        if (self.batcher is None) != (message_type is None):
            raise ConfigError(f"{self.name}: give batcher and message_type together.")
        annotation = message_type
        if annotation is None:
            annotation = signature.first()
            if self.takes_list:
                annotation = element_of(annotation)
            elif element_of(annotation):
                raise ConfigError(f"{self.name} takes a list, so decorate it with @thresher.batch.")
        classes = {get_origin(named) or named: named for named in choices(annotation)}
        if len(classes) < len(choices(annotation)):
            raise ConfigError(f"{self.name} names one generic class twice. Keep one.")
        if not all(isinstance(cls, type) for cls in classes):
            example = "items: list[Order]" if self.takes_list else "message: Order"
            raise ConfigError(
                f"{self.name} needs an annotation on its first parameter that names its message "
                f"class, as in `{example}`."
            )
        return classes

    def _read_connection(self) -> Need | None:
        asked = [n for n in self.needs.values() if n not in (Need.CONTEXT, Need.OUTCOME)]
        if len(asked) > 1:
            raise ConfigError(f"{self.name} asks for several connections. Keep one.")
        if asked and self.is_async != (asked[0] is Need.PSYCOPG_ASYNC):
            fix = "a plain def" if self.is_async else "an async def"
            raise ConfigError(f"{self.name} asks for a {asked[0].value}, so it must be {fix}.")
        return asked[0] if asked else None

    def _check_options(self, names: Mapping[str, Any]) -> None:
        if self.coalesce_by and (self.order_by or self.batcher):
            other = "order_by" if self.order_by else "batcher"
            raise ConfigError(f"{self.name}: coalesce_by does not go with {other}. Keep one.")
        for_a_limit = self.weigh and any(limit.weight for limit in self.limits)
        if (self.weigh is None) != (self.max_weight is None) and not for_a_limit:
            raise ConfigError(f"{self.name}: give weigh and max_weight together.")
        limit = self.max_weight
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ConfigError(f"{self.name}: max_weight must be a number above 0.")
        if not isinstance(self.probe, Probe):
            raise ConfigError(f"{self.name}: probe takes a Probe, as in probe=Probe.bisect().")
        if self.lifespan is not None and not callable(self.lifespan):
            raise ConfigError(f"{self.name}: lifespan takes a function of the app, as App's does.")
        for option in ("coalesce_by", "version_by", "order_by", "group_by", "weigh", "batcher"):
            function = getattr(self, option)
            if function is not None and not callable(function):
                raise ConfigError(f"{self.name}: {option} takes a function, as in lambda m: m.id.")
            sees_messages = option != "batcher" and not (option == "weigh" and self.batcher)
            check_takes(function, option, self.classes if sees_messages else (), names)

    def _check_flow_control(self) -> None:
        if self.version_by and not self.coalesce_by:
            raise ConfigError(
                f"{self.name}: version_by picks one of a key's messages, so it needs coalesce_by."
            )
        if self.debounce and self.max_wait < self.debounce:
            raise ConfigError(
                f"{self.name}: max_wait is the longest that debounce may put a call off, so it "
                "cannot be shorter. Raise it, or leave it out."
            )
        for limit in self.limits:
            if limit.weight and not self.weigh:
                raise ConfigError(
                    f"{self.name}: the limit {limit.name} counts weight, so the handler needs "
                    "weigh=, as in weigh=lambda m: len(m.text)."
                )
            if limit.weight and self.batcher:
                raise ConfigError(
                    f"{self.name}: the limit {limit.name} counts weight before a call begins, and "
                    "a batcher's items are weighed only inside it. Limit items or calls instead."
                )


AnyHandler = Handler[..., Any]


@overload
def batch(function: TakesList[P, R], /, **options: Unpack[BatchOptions]) -> Handler[P, R]: ...
@overload
def batch(**options: Unpack[BatchOptions]) -> Callable[[TakesList[P, R]], Handler[P, R]]: ...
def batch(function: Any = None, /, **options: Unpack[BatchOptions]) -> Any:
    """Make a handler of a function that takes `list[T]`. docs/handlers.md lists the options."""
    return _decorate(function, options, BatchOptions.__optional_keys__, many=True)


@overload
def handler(function: Callable[P, R], /, **options: Unpack[HandlerOptions]) -> Handler[P, R]: ...
@overload
def handler(**options: Unpack[HandlerOptions]) -> Callable[[Callable[P, R]], Handler[P, R]]: ...
def handler(function: Any = None, /, **options: Unpack[HandlerOptions]) -> Any:
    """Make a handler of a function that takes one `T`."""
    return _decorate(function, options, HandlerOptions.__optional_keys__, many=False)


def _decorate(function: Any, options: Any, known: frozenset[str], many: bool) -> Any:
    if unknown := options.keys() - known:
        raise ConfigError(
            f"@thresher.{'batch' if many else 'handler'} has no option {min(unknown)!r}. "
            f"It takes {', '.join(sorted(known))}."
        )
    # Postponed annotations may name classes that are local to the caller.
    names = sys._getframe(2).f_locals
    make = functools.partial(Handler, options=options, names=names, many=many)
    return make if function is None else make(function)


def check_max_attempts(value: int | None) -> int | None:
    return None if value is None else check_count(value, "max_attempts")


def check_count(value: int, name: str, most: int = 10_000) -> int:
    if not isinstance(value, int) or not 1 <= value <= most:
        raise ConfigError(f"{name} must be a whole number from 1 to {most:,}; got {value!r}.")
    return value
