"""Anthropic's messages: read a request."""

from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, Writer, call_shape, without_billing_line
from llamakv.protocol.messages_writer import MessageWriter
from llamakv.protocol.sampling import put, read_effort, read_format, read_options, read_tool

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": ""}
_KEEP_EVERYTHING = [
    {},
    {"edits": []},
    {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
]


def read_messages(body: Fields, model: str) -> tuple[Job, Writer]:
    options = read_options(body)
    put(options, max_tokens=body.take("max_tokens", int), stop=body.take("stop_sequences", list))
    _read_tools(body, options)

    thinking = body.child("thinking")
    if thinking.left:
        kind = thinking.choice("type", ("enabled", "adaptive", "disabled"))
        put(
            options,
            thinking=kind != "disabled",
            thinking_budget=thinking.take("budget_tokens", int),
        )
    elif not options.keys() & {"chat_template_kwargs", "thinking_budget"}:
        options["thinking"] = False  # This protocol's clients expect text in the first block.
    shows_thinking = thinking.choice("display", ("summarized", "omitted"), "") != "omitted"
    output = body.child("output_config")
    read_effort(output, "effort", options)
    read_format(body.child("output_format"), options, nested=False)
    read_format(output.child("format"), options, nested=False)

    body.ignore("metadata", "service_tier", "speed", "cache_control", "inference_geo")
    body.ignore("diagnostics", "user_profile_id", "workspace_id")
    body.refuse("context_management", "Shorten the history yourself.", unless=_KEEP_EVERYTHING)
    body.refuse("mcp_servers", "Offer their tools in tools.", unless=[[]])
    body.refuse("container")
    body.refuse("compaction")

    system = _content(body, "system")
    messages = [{"role": "system", "content": system}] if system else []
    for message in body.each("messages", body.need("messages", list)):
        messages += _turn(message)
    if messages and messages[-1]["role"] == "assistant":
        options["continue_final_message"] = True
    stream = body.take("stream", bool, False)
    job = Job(prompts=[without_billing_line(messages)], options=options, stream=stream)
    return job, MessageWriter(model, shows_thinking)


def _read_tools(body: Fields, options: Json) -> None:
    for n, given in enumerate(body.take("tools", list, [])):
        tool = body.adopt(given, f"tools[{n}]")
        tool.refuse("type", "Only tools with an input_schema can be called.", unless=["custom"])
        tool.refuse("input_examples", "Put them in the description.", unless=[[]])
        tool.ignore("cache_control", "eager_input_streaming")
        options.setdefault("tools", []).append(read_tool(tool, "input_schema"))
    if (choice := body.child("tool_choice")).left:
        options["tool_choice"] = _TOOL_CHOICES[choice.choice("type", _TOOL_CHOICES)] or {
            "type": "function",
            "function": {"name": choice.need("name", str)},
        }
        if choice.take("disable_parallel_tool_use", bool):
            options["parallel_tool_calls"] = False


def _turn(message: Fields) -> list[Json]:
    """Tool results become messages of their own, ahead of the rest of the user's turn."""
    role = message.choice("role", ("user", "assistant", "system"))
    content = message.need("content", (str, list))
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    turn: Json = {"role": role, "content": []}
    results = []
    for block in message.each("content", content):
        match role, block.left.get("type"):
            case "assistant", "thinking":
                earlier = turn.get("reasoning_content", "")
                put(turn, reasoning_content=earlier + block.need("thinking", str) or None)
            case "assistant", "redacted_thinking":
                pass  # Encrypted by another server, for its own models.
            case "assistant", "tool_use":
                call = block.need("id", str), block.need("name", str), block.need("input", dict)
                turn.setdefault("tool_calls", []).append(call_shape(*call))
            case "user", "tool_result":
                results.append(_tool_result(block))
            case _:
                turn["content"].append(_part(block))
    return [*results, turn] if turn["content"] or not results else results


def _tool_result(block: Fields) -> Json:
    parts = _content(block, "content")
    if block.take("is_error", bool):  # Templates have no place for the flag.
        parts.insert(0, {"type": "text", "text": "Error:"})
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts}


def _content(holder: Fields, name: str) -> list[Json]:
    content = holder.take(name, (str, list), "")
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return [_part(block) for block in holder.each(name, content)]


def _part(block: Fields) -> Json:
    kind = block.choice("type", ("text", "image", "document"))
    if kind == "text":
        return {"type": "text", "text": block.need("text", str)}
    source = block.child("source")
    if kind == "document":
        source.choice("type", ("text",))
        block.refuse("citations", unless=[{"enabled": False}])
        lines = block.take("title", str), block.take("context", str), source.need("data", str)
        return {"type": "text", "text": "\n".join(filter(None, lines))}
    if source.choice("type", ("base64", "url")) == "url":
        url = source.need("url", str)
    else:
        url = f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    return {"type": "image_url", "image_url": {"url": url}}
