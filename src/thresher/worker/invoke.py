"""Running user code inside its middleware: a `def` on this thread, a coroutine on the loop."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from typing import Any

from thresher.core.context import BatchContext
from thresher.core.errors import ConfigError
from thresher.worker.setup import Middleware

Loop = asyncio.AbstractEventLoop | None


def call_sync(
    call: Callable[[], Any], middleware: Sequence[Middleware], context: BatchContext, loop: Loop
) -> None:
    failure = None
    with ExitStack() as stack:
        for wrap in middleware:
            manager: Any = wrap(context)
            if not hasattr(manager, "__enter__"):
                raise ConfigError("Middleware around a plain def must be a plain context manager.")
            stack.enter_context(manager)
        try:
            resolve(call(), loop)
        except BaseException as error:
            failure = error
            raise
    if failure is not None:  # middleware that swallows an error must not make it a success
        raise failure


async def call_async(
    call: Callable[[], Any], middleware: Sequence[Middleware], context: BatchContext, timeout: float
) -> None:
    failure = None
    async with AsyncExitStack() as stack:
        for wrap in middleware:
            manager = wrap(context)
            if isinstance(manager, AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)
        try:
            async with asyncio.timeout(timeout):
                result = call()
                if inspect.isawaitable(result):
                    await result
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure


def resolve(result: Any, loop: Loop) -> Any:
    """The result itself, or if it is awaitable, what it gives once the loop has run it."""
    if not inspect.isawaitable(result):
        return result
    assert loop is not None
    value, error = asyncio.run_coroutine_threadsafe(_catch(result), loop).result()
    if error is not None:
        raise error
    return value


async def _catch(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit in a task would end the caller's loop
        return None, error
