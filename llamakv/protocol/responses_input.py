"""OpenAI's responses: input items, as messages."""

from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Json, call_shape, unpack_reasoning
from llamakv.protocol.responses_tools import INPUT, SEARCH, ResponseTools, flat_name

SYSTEM = ("system", "developer")

_ITEMS = "message, reasoning, item_reference, or a call or its output"


def is_reference(item: object) -> bool:
    """A reference may leave its type out."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (
        item.get("type") is None and "id" in item and "role" not in item
    )


def read_items(items: list[Fields], tools: ResponseTools) -> list[Json]:
    """The reasoning, the text and the calls of one turn are separate items, and one message."""
    messages: list[Json] = []

    def turn(*without: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in without):
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def add_result(item: Fields, content: list[Json]) -> None:
        call_id = item.need("call_id", str)
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    for item in items:
        run_here = item.left.get("execution") == "client"
        match item.left.get("type", "message"):
            case "message":
                role = item.choice("role", ("user", "assistant", *SYSTEM))
                if role == "assistant":
                    item.left.setdefault("content", [])  # It is null in a reply that only calls.
                    turn()["content"] += _content(item, "content")
                else:
                    messages.append({"role": role, "content": _content(item, "content")})
            case "reasoning":
                if text := _reasoning(item):
                    turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call" | "custom_tool_call":
                turn().setdefault("tool_calls", []).append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                item.left.setdefault("output", "")  # It is null if the tool returned nothing.
                add_result(item, _content(item, "output"))
            case "tool_search_call" if run_here:
                call = call_shape(item.need("call_id", str), SEARCH, item.need("arguments", dict))
                turn().setdefault("tool_calls", []).append(call)
            case "tool_search_output" if run_here:
                add_result(item, [_text(tools.load(item))])
            case "additional_tools" if not any(m["role"] == "assistant" for m in messages):
                tools.add(item)
            case "additional_tools":
                messages.append({"role": "developer", "content": [_text(tools.load(item))]})
            case _:  # What another server's own tools did.
                item.skip_by_type("input", f"Use {_ITEMS}.")
    return messages


def _call(item: Fields) -> Json:
    name = flat_name(item.need("name", str), item.take("namespace", str))
    custom = item.left["type"] == "custom_tool_call"
    arguments = {INPUT: item.need("input", str)} if custom else item.need("arguments", str)
    return call_shape(item.need("call_id", str), name, arguments)


def _reasoning(item: Fields) -> str:
    def joined(name: str) -> str:
        parts = item.each(name, item.take(name, list, []))
        return "\n".join(part.need("text", str) for part in parts)

    packed = item.take("encrypted_content", str, "")
    return joined("content") or unpack_reasoning(packed) or joined("summary")


def _content(item: Fields, name: str) -> list[Json]:
    content = item.need(name, (str, list))
    if isinstance(content, str):
        return [_text(content)]
    return [_part(part) for part in item.each(name, content)]


def _part(part: Fields) -> Json:
    match part.left.get("type"):
        case "input_text" | "output_text" | "text":
            return _text(part.need("text", str))
        case "refusal":
            return _text(part.need("refusal", str))
        case "input_image":
            part.refuse("file_id", "Send the image in image_url.")
            return {"type": "image_url", "image_url": {"url": part.need("image_url", str)}}
    return part.left


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
