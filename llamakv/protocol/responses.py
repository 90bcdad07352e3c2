"""OpenAI's responses: read a request."""

from llamakv.cache.policies import DropOldTurns
from llamakv.protocol.fields import Fields
from llamakv.protocol.job import Job, Json, Writer, without_billing_line
from llamakv.protocol.responses_input import SYSTEM, is_reference, read_items
from llamakv.protocol.responses_tools import ResponseTools
from llamakv.protocol.responses_writer import ResponseWriter
from llamakv.protocol.sampling import (
    ignore_openai_bookkeeping,
    put,
    read_effort,
    read_format,
    read_limit,
    read_options,
)
from llamakv.protocol.stored import StoredResponses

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
    included = body.take("include", list, [])
    options = _read_options(body)
    put(options, logprobs="message.output_text.logprobs" in included or None)
    tools = ResponseTools()
    tools.add(body)
    previous = body.take("previous_response_id", str)
    history = [] if previous is None else stored.history(previous)
    given = body.need("input", (str, list)) if previous is None else body.take("input", (str, list))
    if isinstance(given, str):
        history.append({"role": "user", "content": given})
    else:
        history += read_items(_resolved(body, given or [], stored), tools)
    tools.put(body, options)

    job = Job(
        # Instructions are not carried over to the next response.
        prompts=[_with_one_system(body.take("instructions", str), history)],
        options=options,
        stream=body.take("stream", bool, False),
        wants_progress=body.take("return_progress", bool, False),
    )
    writer = ResponseWriter(
        {"model": model, **echo},
        history,
        stored if body.take("store", bool, True) else None,
        tools.origins,
        packs_reasoning="reasoning.encrypted_content" in included,
    )
    return job, writer


def _read_options(body: Fields) -> Json:
    options = read_options(body)
    read_limit(body, options, "max_output_tokens")
    put(
        options,
        top_logprobs=body.take("top_logprobs", int),
        parallel_tool_calls=body.take("parallel_tool_calls", bool),
    )

    reasoning, text = body.child("reasoning"), body.child("text")
    read_effort(reasoning, "effort", options)
    reasoning.ignore("summary", "generate_summary")  # The reasoning itself is returned.
    reasoning.hint("context", "The chat template decides.", unless=["auto"])
    reasoning.hint("mode", unless=["standard"])
    read_format(text.child("format"), options, nested=False)
    text.hint("verbosity", "Ask for it in the instructions.", unless=["medium"])
    if body.choice("truncation", ("auto", "disabled"), "disabled") == "auto":
        options["overflow"] = DropOldTurns()

    ignore_openai_bookkeeping(body)
    body.ignore("client_metadata", "storage_routing", "max_tool_calls")  # It caps built-in tools.
    body.child("stream_options").ignore("include_obfuscation")
    body.ignore("access_programs", "background_options")
    body.child("image").hint("context_compression", unless=["auto", "disabled"])
    body.refuse("background", "Use stream.", unless=[False])
    body.refuse("conversation", "Use previous_response_id.")
    body.refuse("prompt", "Send its text as instructions.")
    body.hint("context_management", "Use truncation.", unless=[[]])
    return options


def _resolved(body: Fields, given: list[object], stored: StoredResponses) -> list[Fields]:
    """The input, with each reference replaced by the item that it names."""
    items = body.each("input", given)
    places = [n for n, item in enumerate(given) if is_reference(item)]
    found = stored.items([items[n].need("id", str) for n in places])
    for n, item in zip(places, found, strict=True):
        items[n] = Fields(item, f"input[{n}]", body)
    return items


def _with_one_system(instructions: str | None, history: list[Json]) -> list[Json]:
    """Most templates allow a system message only at the start."""
    parts = [{"type": "text", "text": instructions}] if instructions else []
    start = 0
    while start < len(history) and history[start]["role"] in SYSTEM:
        parts += history[start]["content"]
        start += 1
    system = [{"role": "system", "content": parts}] if parts else []
    return without_billing_line(system + history[start:])
