"""OpenAI's responses: write the answer as output items, in numbered events."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from llamakv.core.events import Event, Reasoning, Text, ToolCall, ToolCallDelta
from llamakv.core.results import Logprob, Result, Usage
from llamakv.protocol.failures import WireError
from llamakv.protocol.job import (
    Json,
    PromptProgress,
    Writer,
    arguments_of,
    dumps,
    logprob_shapes,
    named,
    new_id,
    pack_reasoning,
)
from llamakv.protocol.responses_tools import INPUT, CustomInput, Origin
from llamakv.protocol.stored import StoredResponses, item_id


class ResponseWriter(Writer):
    """A reply in the shape of OpenAI's Responses API.

    `echo` holds the request's fields that a response repeats. `history` is its input, and
    `origins` has what the client calls each of the model's functions.
    """

    def __init__(
        self,
        echo: Json,
        history: list[Json],
        stored: StoredResponses | None,
        origins: Mapping[str, Origin],
        *,
        packs_reasoning: bool,
    ) -> None:
        self._history = history
        self._stored = stored
        self._origins = origins
        self._packs_reasoning = packs_reasoning
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **echo,
        }
        self._numbers = itertools.count()
        self._open: str | None = None
        """The type of the unfinished item, or for text that of its one part."""
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._delta_opening = ""
        self._custom_input = CustomInput()

    def whole(self, results: list[Result]) -> Json:
        (result,) = results
        self._text("reasoning_text", result.reasoning, None)
        self._text("output_text", result.text, result.logprobs)
        for call in result.tool_calls:
            self._call(call)
        self._finish(result)
        return self._response

    def start(self) -> str:
        return "".join(self._say(s, response=self._response) for s in ("created", "in_progress"))

    def progress(self, index: int, progress: PromptProgress) -> str:
        return self._say("in_progress", response=self._outline(), **progress.shape())

    def keep_alive(self) -> str:
        return self._say("in_progress", response=self._outline())

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        if isinstance(event, ToolCallDelta):
            return self._arguments(event, event.arguments)
        if isinstance(event, Text):
            return self._text("output_text", event.text, event.logprobs)
        if isinstance(event, Reasoning):
            return self._text("reasoning_text", event.text, None)
        return self._call(event) if isinstance(event, ToolCall) else ""

    def end(self, results: list[Result]) -> str:
        closing = self._finish(results[0])
        return closing + self._say(self._response["status"], response=self._response)

    def fail(self, error: WireError) -> str:
        detail = {"code": "server_error", "message": str(error)}
        self._response |= {"status": "failed", "error": detail}
        failed = self._say("failed", response=self._response)
        # The specification has the fields flat, but OpenAI's client raises only on `error`.
        flat = {"type": "error", "sequence_number": next(self._numbers), **detail, "param": None}
        return failed + named(flat | error.openai())

    def _say(self, kind: str, **fields: Any) -> str:
        return named({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def _outline(self) -> Json:
        """The response, without the long fields that the first event has repeated already."""
        return self._response | {"instructions": None, "tools": []}

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _add(self, prefix: str, **item: Any) -> str:
        closing = self._close()
        index = len(self._output)
        own = item_id(prefix, self._response["id"], index)
        self._output.append({"id": own, "status": "in_progress", **item})
        self._pieces = []
        return closing + self._say("output_item.added", output_index=index, item=self._output[-1])

    def _done(self, status: str, **fields: Any) -> str:
        self._output[-1] |= {"status": status, **fields}
        index = len(self._output) - 1
        return self._say("output_item.done", output_index=index, item=self._output[-1])

    def _text(self, kind: str, text: str, logprobs: Sequence[Logprob] | None) -> str:
        if not (text or (logprobs and self._open == kind)):
            return ""
        opening = "" if self._open == kind else self._begin(kind)
        self._pieces.append(text)
        shapes = ""
        if logprobs:
            self._logprobs += (shaped := logprob_shapes(logprobs))
            shapes = dumps(shaped)[1:-1]
        return (
            f'{opening}{self._delta_opening},"sequence_number":{next(self._numbers)},'
            f'"delta":{dumps(text)},"logprobs":[{shapes}]}}\n\n'
        )

    def _begin(self, kind: str) -> str:
        if kind == "output_text":
            added = self._add("msg", type="message", role="assistant", content=[])
        else:
            added = self._add("rs", type="reasoning", summary=[], content=[])
        self._open = kind
        self._logprobs = []
        place = self._place() | {"content_index": 0}
        self._delta_opening = named({"type": f"response.{kind}.delta", **place})[: -len("}\n\n")]
        return added + self._say("content_part.added", **place, part=self._part())

    def _part(self) -> Json:
        part = {"type": self._open, "text": "".join(self._pieces)}
        if self._open == "output_text":
            return {**part, "annotations": [], "logprobs": self._logprobs}
        return part

    def _close(self, status: str = "completed") -> str:
        if self._open is None:
            return ""
        if self._open.endswith("_call"):  # Its `ToolCall` would have closed it.
            return self._close_call(None)
        part = self._part()
        place = self._place() | {"content_index": 0}
        fields: Json = {"content": [part]}
        if self._open == "reasoning_text" and self._packs_reasoning:
            fields["encrypted_content"] = pack_reasoning(part["text"])
        self._open = None
        return (
            self._say(f"{part['type']}.done", **place, text=part["text"], logprobs=self._logprobs)
            + self._say("content_part.done", **place, part=part)
            + self._done(status, **fields)
        )

    def _is_open(self, call: ToolCall | ToolCallDelta) -> bool:
        return self._open is not None and self._output[-1].get("call_id") == call.id

    def _call(self, call: ToolCall) -> str:
        unsent = "" if self._is_open(call) else self._arguments(call, arguments_of(call))
        return unsent + self._close_call(call)

    def _begin_call(self, call: ToolCall | ToolCallDelta) -> str:
        origin = self._origins.get(call.name, Origin("function_call", call.name))
        item: Json = {"type": origin.item_type, "call_id": call.id}
        names = {"name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if origin.item_type == "function_call":
            added = self._add("fc", **item, **names, arguments="")
        elif origin.item_type == "custom_tool_call":
            added = self._add("ctc", **item, **names, input="")
            self._custom_input = CustomInput()
        else:
            added = self._add("tsc", **item, execution="client", arguments={})
        self._open = origin.item_type
        return added

    def _arguments(self, call: ToolCall | ToolCallDelta, text: str) -> str:
        opening = "" if self._is_open(call) else self._begin_call(call)
        if self._open == "function_call":
            return opening + self._piece("function_call_arguments", text)
        if self._open == "custom_tool_call":
            return opening + self._piece("custom_tool_call_input", self._custom_input.push(text))
        return opening

    def _piece(self, kind: str, text: str) -> str:
        self._pieces.append(text)
        return text and self._say(f"{kind}.delta", **self._place(), delta=text)

    def _close_call(self, call: ToolCall | None) -> str:
        """With None, the call was cut off."""
        kind = self._open
        self._open = None
        status = "incomplete" if call is None else "completed"
        sent = "".join(self._pieces)
        if kind == "tool_search_call":
            return self._done(status, arguments={} if call is None else call.arguments)
        if kind == "function_call":
            fields = {"name": self._output[-1]["name"], "arguments": sent}
            done = self._say("function_call_arguments.done", **self._place(), **fields)
            return done + self._done(status, arguments=sent)
        whole = sent if call is None else str(call.arguments.get(INPUT, ""))
        return (
            self._piece("custom_tool_call_input", whole[len(sent) :])
            + self._say("custom_tool_call_input.done", **self._place(), input=whole)
            + self._done(status, input=whole)
        )

    def _finish(self, result: Result) -> str:
        status = "completed" if result.finish_reason in ("stop", "tool_calls") else "incomplete"
        closing = self._close(status)
        self._response |= {"status": status, "usage": _usage(result.usage)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._stored is not None:
            self._stored.put(self._response, self._history + result.messages)
        return closing


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
