"""OpenAI's responses: write the answer as output items, in numbered events."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from llamakv.core.events import Event, Reasoning, Text, ToolCall
from llamakv.core.results import Logprob, Result, Usage
from llamakv.protocol.failures import WireError
from llamakv.protocol.job import Json, Writer, arguments_of, dumps, logprob_shapes, named, new_id
from llamakv.protocol.stored import StoredResponses


class ResponseWriter(Writer):
    """A reply in the shape of OpenAI's Responses API.

    `echo` holds the request's fields that a response repeats. `history` is its input.
    """

    def __init__(self, echo: Json, history: list[Json], stored: StoredResponses | None) -> None:
        self._history = history
        self._stored = stored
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
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._delta_opening = ""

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

    def event(self, index: int, event: Event) -> str:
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

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _add(self, prefix: str, **item: Any) -> str:
        closing = self._close()
        self._output.append({"id": new_id(prefix), "status": "in_progress", **item})
        index = len(self._output) - 1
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
            added = self._add("msg_", type="message", role="assistant", content=[])
        else:
            added = self._add("rs_", type="reasoning", summary=[], content=[])
        self._open = kind
        self._pieces = []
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
        part = self._part()
        place = self._place() | {"content_index": 0}
        self._open = None
        return (
            self._say(f"{part['type']}.done", **place, text=part["text"], logprobs=self._logprobs)
            + self._say("content_part.done", **place, part=part)
            + self._done(status, content=[part])
        )

    def _call(self, call: ToolCall) -> str:
        arguments = arguments_of(call)
        name = call.name
        return (
            self._add("fc_", type="function_call", call_id=call.id, name=name, arguments="")
            + self._say("function_call_arguments.delta", **self._place(), delta=arguments)
            + self._say(
                "function_call_arguments.done", **self._place(), name=name, arguments=arguments
            )
            + self._done("completed", arguments=arguments)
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
