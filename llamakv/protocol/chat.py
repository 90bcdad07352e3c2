"""OpenAI's chat completions."""

from collections.abc import Sequence

from llamakv.core.events import Done, Event, Reasoning, Text, ToolCall, ToolCallDelta
from llamakv.core.results import Logprob, Result
from llamakv.protocol.choices import ChoiceWriter, Extras, finish_reason, read_extras, read_n
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import (
    Job,
    Json,
    Writer,
    call_shape,
    data,
    dumps,
    logprob_shapes,
    whole_arguments,
    without_billing_line,
)
from llamakv.protocol.responses_tools import INPUT
from llamakv.protocol.sampling import (
    ignore_openai_bookkeeping,
    put,
    read_effort,
    read_format,
    read_limit,
    read_options,
    read_tool,
)


def read_chat(body: Fields, model: str) -> tuple[Job, Writer]:
    options = read_options(body)
    extras = read_extras(body)
    read_limit(body, options, "max_tokens", "max_completion_tokens")
    _read_tools(body, options)
    _read_thinking(body, options)
    put(
        options,
        logprobs=body.take("logprobs", bool),
        top_logprobs=body.take("top_logprobs", int),
        parallel_tool_calls=body.take("parallel_tool_calls", bool),
        continue_final_message=body.take("continue_final_message", bool) or None,
    )
    read_effort(body, "reasoning_effort", options)
    read_format(body.child("response_format"), options, nested=True)

    ignore_openai_bookkeeping(body)
    body.ignore("store", "prediction")
    opens_a_turn = "continue_final_message" not in options
    body.refuse("add_generation_prompt", "Use continue_final_message alone.", unless=[opens_a_turn])
    body.refuse("functions", "Use tools.", unless=[[]])
    body.refuse("function_call", "Use tool_choice.")
    body.refuse("modalities", "Only text is generated.", unless=[["text"]])
    body.refuse("audio", "Only text is generated.")
    body.hint("verbosity", "Ask for it in the system message.", unless=["medium"])
    body.hint("web_search_options", "Offer a search as a function tool.")

    messages = [_message(each) for each in body.each("messages", body.need("messages", list))]
    job = Job(
        prompts=[without_billing_line(messages)],
        options=options,
        n=read_n(body),
        stream=body.take("stream", bool, False),
        wants_prompt_ids=extras.token_ids,
        wants_progress=body.take("return_progress", bool, False),
    )
    return job, _ChatWriter(job, extras, model)


def _read_tools(body: Fields, options: Json) -> None:
    """Each goes on unchanged, in the caller's key order."""
    tools = []
    for n, given in enumerate(body.take("tools", list, ())):
        tool = body.adopt(given, f"tools[{n}]")
        if tool.left.get("type", "function") != "function":
            tool.skip_by_type("tools", "Use function.")
            continue
        tool.ignore("type", "cache_control")
        function = tool.child("function")
        function.refuse("defer_loading", unless=[False])  # Nothing here could load it.
        read_tool(function, "parameters")
        tools.append(given)
    choice = body.take("tool_choice", (str, dict))
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = body.adopt(choice.get("allowed_tools"), "tool_choice.allowed_tools")
        listed = allowed.each("tools", allowed.need("tools", list))
        names = {tool.child("function").take("name", str) for tool in listed}
        tools = [tool for tool in tools if tool["function"]["name"] in names]
        choice = allowed.choice("mode", ("auto", "required"))
    elif choice == "any" and all(tool["function"]["name"] != "any" for tool in tools):
        choice = "required"  # Mistral's word for it.
    put(options, tools=tools or None, tool_choice=choice)


def _read_thinking(body: Fields, options: Json) -> None:
    """A switch, or the object that DeepSeek's and Z.ai's clients send."""
    thinking = body.take("thinking", (bool, dict))
    if isinstance(thinking, dict):
        described = body.adopt(thinking, "thinking")
        put(options, thinking_budget=described.take("budget_tokens", int))
        thinking = described.need("type", str) != "disabled"
    put(options, thinking=thinking)


def _message(message: Fields) -> Json:
    """The engine takes this shape, and the template sees any other keys."""
    message.refuse("function_call", "Use tool_calls.")
    message.refuse("audio", "Send its transcript as content.")
    if reasoning := message.take("reasoning", str):
        message.left.setdefault("reasoning_content", reasoning)
    if calls := message.each("tool_calls", message.take("tool_calls", list, [])):
        message.left["tool_calls"] = [_call(call) for call in calls]
    refusal = message.take("refusal", str)
    if message.left.get("role") in ("assistant", "tool"):
        message.left.setdefault("content", refusal)
    if message.left.get("role") == "assistant" and isinstance(message.left["content"], list):
        _read_reply_parts(message.left)
    return message.left


def _call(call: Fields) -> Json:
    """A custom tool's call is shown as a function's, as it is in responses."""
    if call.left.get("type") == "custom":
        custom = Fields(call.need("custom", dict), call.path("custom"))
        arguments = {INPUT: custom.need("input", str)}
        return call_shape(call.need("id", str), custom.need("name", str), arguments)
    match call.left:
        case {"function": {"arguments": str(text)} as function}:
            function["arguments"] = whole_arguments(text)
    return call.left


def _read_reply_parts(reply: Json) -> None:
    """A refusal is text. Reasoning is a part in histories that began on another provider."""
    parts = []
    thoughts = []
    for part in reply["content"]:
        match part:
            case {"type": "refusal", "refusal": text} | {"type": "output_text", "text": text}:
                parts.append({"type": "text", "text": text})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass  # Encrypted by another server, for its own models.
            case _:
                parts.append(part)
    reply["content"] = parts
    if thoughts:
        reply.setdefault("reasoning_content", "".join(thoughts))


class _ChatWriter(ChoiceWriter):
    def __init__(self, job: Job, extras: Extras, model: str) -> None:
        kind = "chat.completion.chunk" if job.stream else "chat.completion"
        super().__init__(job, extras, model, "chatcmpl-", kind)
        self._begun: set[tuple[int, int]] = set()
        """The calls whose arguments are being streamed, by the choice's index and their own."""

    def whole(self, results: list[Result]) -> Json:
        choices = []
        for index, result in enumerate(results):
            content = result.text or (None if result.tool_calls else "")
            message = {"role": "assistant", "content": content, "refusal": None}
            calls = [call.to_openai() for call in result.tool_calls]
            put(message, reasoning_content=result.reasoning or None, tool_calls=calls or None)
            choice = {"index": index, "message": message, "finish_reason": finish_reason(result)}
            choices.append(choice | self._tokens(result.token_ids, result.logprobs))
        return {**self._head, "choices": choices, "usage": self._usage(results), **self._prompt()}

    def start(self) -> str:
        delta = {"role": "assistant", "content": ""}
        choices = ({"index": n, "delta": delta, "finish_reason": None} for n in range(self._job.n))
        return "".join(data({**self._head, "choices": [c], **self._prompt()}) for c in choices)

    def event(self, index: int, event: Event | ToolCallDelta) -> str:
        delta: Json
        if isinstance(event, Text | Reasoning):
            name = "content" if isinstance(event, Text) else "reasoning_content"
            if event.logprobs is None and not self._extras.token_ids:
                return event.text and (
                    f'{self._opening}{{"index":{index},"delta":{{"{name}":{dumps(event.text)}}},'
                    '"finish_reason":null}]}\n\n'
                )
            delta = {name: event.text}
        elif isinstance(event, ToolCallDelta):
            delta = {"tool_calls": [self._call_delta(index, event)]}
            return self._chunk(self._blank(index) | {"delta": delta})
        elif isinstance(event, ToolCall) and (index, event.index) in self._begun:
            if event.logprobs is None and not self._extras.token_ids:
                return ""
            delta = {}
        elif isinstance(event, ToolCall):
            delta = {"tool_calls": [{"index": event.index, **event.to_openai()}]}
        elif isinstance(event, Done):
            reason = finish_reason(event.result)
            return self._chunk({"index": index, "delta": {}, "finish_reason": reason})
        else:
            return ""
        choice = {"index": index, "delta": delta, "finish_reason": None}
        return self._chunk(choice | self._tokens(event.token_ids, event.logprobs))

    def _blank(self, index: int) -> Json:
        return {"index": index, "delta": {}, "finish_reason": None}

    def _call_delta(self, index: int, delta: ToolCallDelta) -> Json:
        """Clients join every text that they are sent, so the id and the name come only once."""
        if (index, delta.index) in self._begun:
            return {"index": delta.index, "function": {"arguments": delta.arguments}}
        self._begun.add((index, delta.index))
        function = {"name": delta.name, "arguments": delta.arguments}
        return {"index": delta.index, "id": delta.id, "type": "function", "function": function}

    def _tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> Json:
        fields: Json = {"logprobs": None}
        if logprobs is not None:
            content = logprob_shapes(logprobs, self._extras.tokens_as_ids)
            fields["logprobs"] = {"content": content, "refusal": None}
        return fields | {"token_ids": ids} if self._extras.token_ids else fields

    def _prompt(self) -> Json:
        return {"prompt_token_ids": self.prompt_ids[0]} if self.prompt_ids else {}
