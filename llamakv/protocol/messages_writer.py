"""Anthropic's messages: write the answer as content blocks."""

from llamakv.core.events import Event, Reasoning, Text, ToolCall
from llamakv.core.results import Result, Usage
from llamakv.protocol.failures import WireError
from llamakv.protocol.job import Json, Writer, arguments_of, dumps, named, new_id

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}


class MessageWriter(Writer):
    """A reply in the shape of Anthropic's Messages API."""

    def __init__(self, model: str, shows_thinking: bool) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = shows_thinking
        self._index = -1
        self._open: str | None = None

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        content = [_thinking(result.reasoning * self._shows_thinking)] if result.reasoning else []
        content += [{"type": "text", "text": result.text}] if result.text else []
        content += [_tool_use(call, call.arguments) for call in result.tool_calls]
        return {**self._head, "content": content, **_stop(result), "usage": _usage(result.usage)}

    def start(self) -> str:
        # What is cached is known only later. Clients take the counts from the last event.
        usage = {"input_tokens": 0, "output_tokens": 0}
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named({"type": "message_start", "message": self._head | blank})

    def event(self, index: int, event: Event) -> str:
        if isinstance(event, Text) and event.text:
            opening = "" if self._open == "text" else self._begin({"type": "text", "text": ""})
            return opening + self._delta("text_delta", "text", event.text)
        if isinstance(event, Reasoning) and event.text:
            opening = "" if self._open == "thinking" else self._begin(_thinking(""))
            if not self._shows_thinking:
                return opening
            return opening + self._delta("thinking_delta", "thinking", event.text)
        if isinstance(event, ToolCall):
            opening = self._begin(_tool_use(event, {}))
            delta = self._delta("input_json_delta", "partial_json", arguments_of(event))
            return opening + delta + self._close()
        return ""

    def end(self, results: list[Result]) -> str:
        (result,) = results
        last = {"type": "message_delta", "delta": _stop(result), "usage": _usage(result.usage)}
        return self._close() + named(last) + named({"type": "message_stop"})

    def fail(self, error: WireError) -> str:
        return named(error.anthropic())

    def _begin(self, block: Json) -> str:
        closing = self._close()
        self._index = self._index + 1
        self._open = block["type"]
        start = {"type": "content_block_start", "index": self._index, "content_block": block}
        return closing + named(start)

    def _delta(self, kind: str, name: str, text: str) -> str:
        return (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{self._index},"delta":{{"type":"{kind}","{name}":{dumps(text)}}}}}\n\n'
        )

    def _close(self) -> str:
        was_open = self._open
        self._open = None
        return named({"type": "content_block_stop", "index": self._index}) if was_open else ""


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop(result: Result) -> Json:
    if result.finish_reason == "stop" and result.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_string}
    reason = _STOP_REASONS.get(result.finish_reason, "max_tokens")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
