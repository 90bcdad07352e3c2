"""OpenAI's responses: read a request."""

from llamakv.cache.policies import DropOldTurns
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, Writer, call_shape, without_billing_line
from llamakv.protocol.responses_writer import ResponseWriter
from llamakv.protocol.sampling import (
    ignore_openai_bookkeeping,
    put,
    read_effort,
    read_format,
    read_options,
    read_tool,
)
from llamakv.protocol.stored import StoredResponses

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_SYSTEM = ("system", "developer")
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}


def read_response(body: Fields, model: str, stored: StoredResponses) -> tuple[Job, Writer]:
    echo = {name: body.left.get(name, default) for name, default in _ECHOED.items()}
    options = _read_options(body)
    previous = body.take("previous_response_id", str)
    history = [] if previous is None else stored.get(previous)[1]
    given = body.need("input", (str, list)) if previous is None else body.take("input", (str, list))
    if isinstance(given, str):
        history.append({"role": "user", "content": given})
    else:
        history += _messages(body.each("input", given or []))

    # Instructions are not carried over to the next response.
    messages = _with_one_system(body.take("instructions", str), history)
    job = Job(prompts=[messages], options=options, stream=body.take("stream", bool, False))
    keeper = stored if body.take("store", bool, True) else None
    return job, ResponseWriter({"model": model, **echo}, history, keeper)


def _read_options(body: Fields) -> Json:
    options = read_options(body)
    put(
        options,
        max_tokens=body.take("max_output_tokens", int),
        top_logprobs=body.take("top_logprobs", int),
        logprobs="message.output_text.logprobs" in body.take("include", list, []) or None,
        parallel_tool_calls=body.take("parallel_tool_calls", bool),
    )
    for n, given in enumerate(body.take("tools", list, [])):
        tool = body.adopt(given, f"tools[{n}]")
        tool.choice("type", ("function",))
        tool.ignore("output_schema")
        options.setdefault("tools", []).append(read_tool(tool, "parameters"))
    if isinstance(choice := body.take("tool_choice", (str, dict)), dict):
        named = body.adopt(choice, "tool_choice")
        kind = named.choice("type", ("function",))
        choice = {"type": kind, "function": {"name": named.need("name", str)}}
    put(options, tool_choice=choice)

    reasoning, text = body.child("reasoning"), body.child("text")
    read_effort(reasoning, "effort", options)
    reasoning.ignore("summary", "generate_summary")  # The reasoning itself is returned.
    reasoning.refuse("context", "The chat template decides.", unless=["auto"])
    reasoning.refuse("mode", unless=["standard"])
    read_format(text.child("format"), options, nested=False)
    text.refuse("verbosity", "Ask for it in the instructions.", unless=["medium"])
    if body.choice("truncation", ("auto", "disabled"), "disabled") == "auto":
        options["overflow"] = DropOldTurns()

    ignore_openai_bookkeeping(body)
    body.ignore("client_metadata", "storage_routing", "max_tool_calls")  # It caps built-in tools.
    body.child("stream_options").ignore("include_obfuscation")
    body.ignore("access_programs", "background_options")
    body.child("image").refuse("context_compression", unless=["auto", "disabled"])
    body.refuse("background", "Use stream.", unless=[False])
    body.refuse("conversation", "Use previous_response_id.")
    body.refuse("prompt", "Send its text as instructions.")
    body.refuse("context_management", "Use truncation.", unless=[[]])
    return options


def _messages(items: list[Fields]) -> list[Json]:
    """The reasoning, the text and the calls of one turn are separate items, and one message."""
    messages: list[Json] = []

    def turn(*without: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in without):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in items:
        kind = item.choice("type", _ITEMS, "message")
        if kind == "function_call":
            call = item.need("call_id", str), item.need("name", str), item.need("arguments", str)
            turn().setdefault("tool_calls", []).append(call_shape(*call))
        elif kind == "function_call_output":
            call_id = item.need("call_id", str)
            output = _content(item, "output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        elif kind == "reasoning":
            name = "content" if item.left.get("content") else "summary"
            parts = item.each(name, item.take(name, list, []))
            if text := "\n".join(part.need("text", str) for part in parts):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif (role := item.choice("role", ("user", "assistant", *_SYSTEM))) == "assistant":
            turn()["content"] += _content(item, "content")
        else:
            messages.append({"role": role, "content": _content(item, "content")})
    return messages


def _content(item: Fields, name: str) -> list[Json]:
    content = item.need(name, (str, list))
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [_part(part) for part in item.each(name, content)]


def _part(part: Fields) -> Json:
    match part.left.get("type"):
        case "input_text" | "output_text" | "text":
            return {"type": "text", "text": part.need("text", str)}
        case "refusal":
            return {"type": "text", "text": part.need("refusal", str)}
        case "input_image":
            part.refuse("file_id", "Send the image in image_url.")
            return {"type": "image_url", "image_url": {"url": part.need("image_url", str)}}
    return part.left


def _with_one_system(instructions: str | None, history: list[Json]) -> list[Json]:
    """Most templates allow a system message only at the start."""
    parts = [{"type": "text", "text": instructions}] if instructions else []
    start = 0
    while start < len(history) and history[start]["role"] in _SYSTEM:
        parts += history[start]["content"]
        start += 1
    system = [{"role": "system", "content": parts}] if parts else []
    return without_billing_line(system + history[start:])
