"""Anthropic's messages: write the answer as content blocks."""

from llamakv.core.events import Event, Reasoning, Text, ToolCall, ToolCallDelta
from llamakv.core.results import Result
from llamakv.protocol.failures import WireError
from llamakv.protocol.job import (
    Json,
    PromptProgress,
    Writer,
    arguments_of,
    dumps,
    named,
    new_id,
    pack_reasoning,
)

_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}


class MessageWriter(Writer):
    """A reply in the shape of Anthropic's Messages API."""

    def __init__(self, model: str, shows_thinking: bool) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = shows_thinking
        self._started = False
        self._index = -1
        self._open: Json = {}
        """The block that deltas go to, as it began. Empty between blocks."""
        self._unshown: list[str] = []

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        content = [self._thinking(result.reasoning)] if result.reasoning else []
        content += [{"type": "text", "text": result.text}] if result.text else []
        content += [_tool_use(call, call.arguments) for call in result.tool_calls]
        return {**self._head, "content": content, **_stop(result), "usage": _final_usage(result)}

    def start(self) -> str:
        """The first event counts the prompt's tokens, so it waits for `progress`."""
        return ""

    def progress(self, index: int, progress: PromptProgress) -> str:
        if self._started:
            return ""
        self._started = True
        usage = _usage(progress.total, progress.cached, 0)
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named({"type": "message_start", "message": self._head | blank})

    def keep_alive(self) -> str:
        return named({"type": "ping"})

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        kind = self._open.get("type")
        if isinstance(event, Text) and event.text:
            opening = "" if kind == "text" else self._begin({"type": "text", "text": ""})
            return opening + self._delta("text_delta", "text", event.text)
        if isinstance(event, Reasoning) and event.text:
            blank = {"type": "thinking", "thinking": "", "signature": ""}
            opening = "" if kind == "thinking" else self._begin(blank)
            if not self._shows_thinking:
                self._unshown.append(event.text)
                return opening
            return opening + self._delta("thinking_delta", "thinking", event.text)
        if isinstance(event, ToolCallDelta):
            return self._arguments(event, event.arguments)
        if isinstance(event, ToolCall):
            streamed = self._open.get("id") == event.id
            return ("" if streamed else self._arguments(event, arguments_of(event))) + self._close()
        return ""

    def end(self, results: list[Result]) -> str:
        (result,) = results
        last = {"type": "message_delta", "delta": _stop(result), "usage": _final_usage(result)}
        return self._close() + named(last) + named({"type": "message_stop"})

    def fail(self, error: WireError) -> str:
        return named(error.anthropic())

    def _thinking(self, text: str) -> Json:
        """Thinking that is not shown comes back in the signature, or the cache would miss it."""
        if self._shows_thinking:
            return {"type": "thinking", "thinking": text, "signature": ""}
        return {"type": "thinking", "thinking": "", "signature": pack_reasoning(text)}

    def _arguments(self, call: ToolCall | ToolCallDelta, text: str) -> str:
        opening = "" if self._open.get("id") == call.id else self._begin(_tool_use(call, {}))
        return opening + (text and self._delta("input_json_delta", "partial_json", text))

    def _begin(self, block: Json) -> str:
        closing = self._close()
        self._index = self._index + 1
        self._open = block
        start = {"type": "content_block_start", "index": self._index, "content_block": block}
        return closing + named(start)

    def _delta(self, kind: str, name: str, text: str) -> str:
        return (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{self._index},"delta":{{"type":"{kind}","{name}":{dumps(text)}}}}}\n\n'
        )

    def _close(self) -> str:
        if not self._open:
            return ""
        self._open = {}
        closing = named({"type": "content_block_stop", "index": self._index})
        if unshown := "".join(self._unshown):
            self._unshown = []
            return self._delta("signature_delta", "signature", pack_reasoning(unshown)) + closing
        return closing


def _tool_use(call: ToolCall | ToolCallDelta, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop(result: Result) -> Json:
    if result.finish_reason == "stop" and result.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_string}
    reason = _STOP_REASONS.get(result.finish_reason, "max_tokens")
    return {"stop_reason": reason, "stop_sequence": None}


def _final_usage(result: Result) -> Json:
    usage = result.usage
    return _usage(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)


def _usage(prompt: int, cached: int, completion: int) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": completion,
    }
