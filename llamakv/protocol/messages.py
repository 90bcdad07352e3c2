"""Anthropic's messages: read a request."""

from llamakv.protocol.failures import WireError
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import (
    Job,
    Json,
    Writer,
    call_shape,
    unpack_reasoning,
    without_billing_line,
)
from llamakv.protocol.messages_tools import MessageTools
from llamakv.protocol.messages_writer import MessageWriter
from llamakv.protocol.sampling import put, read_effort, read_format, read_limit, read_options

_PARTS = ("text", "image", "document", "search_result")
_KEEP_EVERYTHING = [
    {},
    {"edits": []},
    {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
]


def read_messages(body: Fields, model: str) -> tuple[Job, Writer]:
    _check_thread(body)
    options = read_options(body)
    read_limit(body, options, "max_tokens")
    put(options, stop=body.take("stop_sequences", list))
    tools = MessageTools(body)

    thinking = body.child("thinking")
    if thinking.left:
        kind = thinking.choice("type", ("enabled", "adaptive", "between_tools", "disabled"))
        put(
            options,
            thinking=kind != "disabled",
            thinking_budget=thinking.take("budget_tokens", int),
        )
    elif not options.keys() & {"chat_template_kwargs", "thinking_budget"}:
        options["thinking"] = False  # This protocol's clients expect text in the first block.
    shows_thinking = thinking.take("display", str) != "omitted"
    output = body.child("output_config")
    read_effort(output, "effort", options)
    read_format(body.child("output_format"), options, nested=False)
    read_format(output.child("format"), options, nested=False)

    body.ignore("metadata", "service_tier", "speed", "cache_control", "inference_geo")
    body.ignore("diagnostics", "user_profile_id", "workspace_id")
    body.hint("context_management", "Shorten the history yourself.", unless=_KEEP_EVERYTHING)
    body.hint("mcp_servers", "Offer their tools in tools.", unless=[[]])
    body.refuse("container")
    body.refuse("compaction")

    system = _content(body, "system", tools)
    messages = [{"role": "system", "content": system}] if system else []
    for message in body.each("messages", body.need("messages", list)):
        messages += _turn(message, tools)
    tools.put(body, options)
    if messages and messages[-1]["role"] == "assistant":
        options["continue_final_message"] = True
    job = Job(
        prompts=[without_billing_line(messages)],
        options=options,
        stream=body.take("stream", bool, False),
        wants_progress=True,
    )
    return job, MessageWriter(model, shows_thinking)


def _check_thread(body: Fields) -> None:
    """No thread is kept. Told that its own is lost, Anthropic's client sends the whole history."""
    thread = body.child("thread")
    if thread.choice("type", ("create", "continue"), "create") == "continue":
        message = "No thread is kept. Send the whole history in messages."
        raise WireError(404, message, param="thread", code="thread_not_found")


def _turn(message: Fields, tools: MessageTools) -> list[Json]:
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
                shown = block.need("thinking", str)
                thought = shown or unpack_reasoning(block.take("signature", str, ""))
                put(turn, reasoning_content=turn.get("reasoning_content", "") + thought or None)
            case "assistant", "redacted_thinking":
                pass  # Encrypted by another server, for its own models.
            case "assistant", "tool_use":
                call = block.need("id", str), block.need("name", str), block.need("input", dict)
                turn.setdefault("tool_calls", []).append(call_shape(*call))
            case "user", "tool_result":
                results.append(_tool_result(block, tools))
            case _:
                turn["content"] += _parts(block, tools)
    says_nothing = not turn["content"] and (results or role == "system")
    return results if says_nothing else [*results, turn]


def _tool_result(block: Fields, tools: MessageTools) -> Json:
    parts = _content(block, "content", tools)
    if block.take("is_error", bool):  # Templates have no place for the flag.
        parts.insert(0, {"type": "text", "text": "Error:"})
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts}


def _content(holder: Fields, name: str, tools: MessageTools) -> list[Json]:
    content = holder.take(name, (str, list), "")
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return [part for block in holder.each(name, content) for part in _parts(block, tools)]


def _parts(block: Fields, tools: MessageTools) -> list[Json]:
    match block.left.get("type"):
        case "tool_reference":
            text = tools.load(block.need("tool_name", str))
        case "tool_addition":
            text = tools.add(block.child("tool"))
        case "tool_removal":
            text = tools.remove(block.child("tool"))
        case "document":
            return _document(block, tools)
        case kind if kind in _PARTS:
            return [_part(block)]
        case _:  # What another server's own tools did.
            block.skip_by_type("messages.content", f"Use {', '.join(_PARTS)}.")
            text = ""
    return [{"type": "text", "text": text}] if text else []


def _document(block: Fields, tools: MessageTools) -> list[Json]:
    """Plain text, or blocks of text and images."""
    source = block.child("source")
    block.hint("citations", unless=[{"enabled": False}])
    lines = [block.take("title", str), block.take("context", str)]
    if source.choice("type", ("text", "content")) == "text":
        lines.append(source.need("data", str))
        parts = []
    else:
        parts = _content(source, "content", tools)
    text = "\n".join(filter(None, lines))
    return [{"type": "text", "text": text}, *parts] if text else parts


def _part(block: Fields) -> Json:
    kind = block.choice("type", _PARTS)
    if kind == "text":
        return {"type": "text", "text": block.need("text", str)}
    if kind == "search_result":
        found = [
            each.need("text", str) for each in block.each("content", block.need("content", list))
        ]
        heading = [block.need("title", str), block.need("source", str)]
        return {"type": "text", "text": "\n".join(heading + found)}
    source = block.child("source")
    if source.choice("type", ("base64", "url")) == "url":
        url = source.need("url", str)
    else:
        url = f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    return {"type": "image_url", "image_url": {"url": url}}
