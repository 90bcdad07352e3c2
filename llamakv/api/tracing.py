"""OpenTelemetry spans by the GenAI conventions, for an app that has set up a tracer.

Such an app has imported OpenTelemetry, so this module never imports it first. No span holds a
caller's or a model's text. That rules out stop strings, and the messages of errors.
"""

import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from llamakv.core.errors import OutputError
from llamakv.core.options import Settings
from llamakv.core.results import Result, ToolCall, Usage

if TYPE_CHECKING:
    from opentelemetry import trace

T = TypeVar("T")
Attributes = Mapping[str, Any]

AGENT = "invoke_agent"
"""The operation of a reply that may run tools."""
_GENERATING = ("chat", "text_completion", AGENT)
_SAMPLING = (
    "max_tokens", "temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty", "seed",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Target:
    """The model that a request goes to."""

    model: str | None
    server: tuple[str, int] | None = None
    """The host and the port, unless the model is in this process."""


class Span:
    """One operation. Without a tracer it does nothing, and so do its children."""

    def __init__(self, span: "trace.Span | None" = None, target: Target | None = None) -> None:
        self._span = span
        self._target = target

    @classmethod
    def start(cls, operation: str, target: Target, settings: Settings | None = None) -> "Span":
        """A child of the caller's current span."""
        if (tracer := _tracer()) is None:
            return cls()
        from opentelemetry.trace import SpanKind

        host, port = target.server or (None, None)
        attributes = {
            "gen_ai.operation.name": operation,
            # Of a server we know only whose protocol it speaks.
            "gen_ai.provider.name": "openai" if target.server else "llamakv",
            "gen_ai.request.model": target.model,
            **(_asked(settings) if settings and operation in _GENERATING else {}),
        }
        if operation == AGENT:
            return cls(tracer.start_span(operation, attributes=_given(attributes)), target)
        span = tracer.start_span(
            f"{operation} {target.model or ''}".strip(),
            kind=SpanKind.CLIENT if target.server else SpanKind.INTERNAL,
            attributes=_given(attributes | {"server.address": host, "server.port": port}),
        )
        return cls(span, target)

    def round(self, operation: str, settings: Settings) -> "Span":
        """A child, for one round of a tool loop."""
        if self._target is None:
            return Span()
        with self.current():
            return Span.start(operation, self._target, settings)

    def tool(self, call: ToolCall) -> "Span":
        """A child, for a function that the model has called."""
        if self._span is None or (tracer := _tracer()) is None:
            return Span()
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        with self.current():
            return Span(tracer.start_span(f"execute_tool {call.name}", attributes=attributes))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Spans that begin in the block, or in a context that is copied there, are its children."""
        if self._span is None:
            yield
            return
        from opentelemetry.trace import use_span

        with use_span(self._span, record_exception=False, set_status_on_exception=False):
            yield

    def end(self, outcome: object = None, response_id: str | None = None) -> None:
        """`outcome` is an error, or what the operation has returned."""
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        if isinstance(outcome, BaseException):
            self._span.set_attribute("error.type", type(outcome).__qualname__)
            self._span.set_status(StatusCode.ERROR)
        told = _answered(outcome.result if isinstance(outcome, OutputError) else outcome)
        self._span.set_attributes(_given({**told, "gen_ai.response.id": response_id}))
        self._span.end()

    def end_with(self, work: Future[Any]) -> None:
        """End it when the work does. A cancel is an error here, as no result comes of it."""
        is_tool = self._target is None  # What a tool returns is none of a span's business.

        def end(_: object) -> None:
            error = CancelledError() if work.cancelled() else work.exception()
            self.end(error if is_tool or error is not None else work.result())

        if self._span is not None:
            work.add_done_callback(end)


async def traced(operation: str, target: Target, work: Callable[[], Awaitable[T]]) -> T:
    """Do work that is not a reply, such as embedding, in a span."""
    span = Span.start(operation, target)
    try:
        with span.current():
            value = await work()
    except BaseException as error:
        span.end(error)
        raise
    span.end(value)
    return value


def trace_headers() -> dict[str, str]:
    """What lets a server's spans join the current trace."""
    headers: dict[str, str] = {}
    if _tracer() is not None:
        from opentelemetry.propagate import inject

        inject(headers)
    return headers


def _tracer() -> "trace.Tracer | None":
    if sys.modules.get("opentelemetry.trace") is None:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return _tracer_of(provider)


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: "trace.TracerProvider") -> "trace.Tracer":
    return provider.get_tracer("llamakv")


def _asked(settings: Settings) -> Attributes:
    known = filter(settings.decides, _SAMPLING)
    sampling = {f"gen_ai.request.{name}": getattr(settings, name) for name in known}
    return {**sampling, "gen_ai.output.type": settings.schema and "json"}


def _answered(value: object) -> Attributes:
    attributes: dict[str, Any] = {}
    if isinstance(usage := getattr(value, "usage", None), Usage):
        attributes["gen_ai.usage.input_tokens"] = usage.prompt_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
    if (vectors := getattr(value, "vectors", None)) is not None:
        attributes["gen_ai.embeddings.dimension.count"] = vectors.shape[1]
    if isinstance(value, Result):
        attributes |= {
            "gen_ai.usage.output_tokens": value.usage.completion_tokens,
            "gen_ai.usage.reasoning.output_tokens": value.usage.reasoning_tokens or None,
            "gen_ai.response.finish_reasons": [value.finish_reason],
            "gen_ai.response.time_to_first_chunk": value.timings.first_token,
        }
    return attributes


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
