"""Run one round's tool calls together, and say what the model is to be told."""

import functools
import logging
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from llamakv.api.tool_loop.caller import Caller
from llamakv.api.tracing import Span
from llamakv.core.events import ToolCall, ToolResult
from llamakv.core.options import Settings

_logger = logging.getLogger("llamakv")

# A cancel_event, and an engine that closes, can only be polled.
_POLL_SECONDS = 0.02


def runnable(calls: Sequence[ToolCall], settings: Settings) -> list[ToolCall]:
    names = {tool.name for tool in settings.tools if tool.call is not None}
    return [call for call in calls if call.name in names]


def checked(calls: Sequence[ToolCall], settings: Settings) -> list[ToolCall]:
    """The calls that go back to the caller, each with any fault in its arguments."""
    schemas = {tool.name: tool.schema for tool in settings.tools}
    marked = []
    for call in calls:
        try:
            if call.name in schemas:
                schemas[call.name].check(call.arguments)
        except ValueError as error:
            _logger.warning("A call of the tool %r does not fit its schema.", call.name)
            call = replace(call, error=str(error))
        marked.append(call)
    return marked


def results(
    calls: Sequence[ToolCall],
    settings: Settings,
    caller: Caller,
    wanted: Callable[[], bool],
    parent: Span,
) -> Iterator[ToolResult]:
    """In the order in which they end, for as long as they are `wanted`. It blocks."""
    functions = {tool.name: tool.call for tool in settings.tools if tool.call is not None}
    deadline = time.monotonic() + settings.tool_timeout
    ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    running: dict[Future[Any], ToolCall] = {}
    try:
        for call in calls:
            span = parent.tool(call)
            future = caller.start(functools.partial(functions[call.name], call.arguments), span)
            span.end_with(future)
            running[future] = call
            future.add_done_callback(ended.put)
        while running and wanted():
            try:
                future = ended.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > deadline:
                    for late in list(running):
                        late.cancel()
                continue
            is_late = time.monotonic() > deadline
            yield _result(running.pop(future), future, settings.tool_timeout, is_late=is_late)
    finally:
        for future in running:
            future.cancel()


def _result(call: ToolCall, future: Future[Any], timeout: float, *, is_late: bool) -> ToolResult:
    try:
        if future.cancelled():
            if is_late:
                raise TimeoutError(f"the tool was stopped, as it may take {timeout:g} seconds")
            raise CancelledError("something that the tool awaited was cancelled")
        value = future.result()
        text = (
            value
            if isinstance(value, str)
            else to_json(value, fallback=_plain, bytes_mode="base64").decode()
        )
        return ToolResult(call, _whole(text), value)
    except BaseException as error:  # The tool's own, whatever it is.
        return ToolResult(
            call, _whole(f"Error: {type(error).__name__}: {describe(error)}"), None, error
        )


def _plain(value: Any) -> Any:
    """An array as a list, and anything else as text. `str` would leave out a long one's middle."""
    if not hasattr(type(value), "tolist") or hasattr(value, "keys"):  # A Series has labels.
        return str(value)
    match getattr(getattr(value, "dtype", None), "kind", None):
        case "f":  # Through text, a float32's 0.1 does not become 0.10000000149011612.
            value = value.astype(str).astype(float)
        case "M" | "m" | "c":  # Dates would become counts of nanoseconds.
            value = value.astype(str)
    return value.tolist()


def describe(error: BaseException) -> str:
    """Pydantic's own text has links, and repeats the input."""
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors()[:8]
    )


def _whole(text: str) -> str:
    return text.encode(errors="replace").decode()
