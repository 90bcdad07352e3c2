"""The fields that every protocol shares, as request options. The engine checks their ranges."""

from typing import Any

from llamakv.protocol.fields import Fields, Kind, parse_json
from llamakv.protocol.job import Json
from llamakv.protocol.overflow import read_overflow

_OPTIONS: dict[str, Kind] = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "min_keep": int,
    "typical_p": float,
    "xtc_probability": float,
    "xtc_threshold": float,
    "repeat_penalty": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "penalty_last_n": int,
    "dry_multiplier": float,
    "dry_base": float,
    "dry_allowed_length": int,
    "dry_penalty_last_n": int,
    "dry_sequence_breakers": list,
    "seed": int,
    "stop": (str, list),
    "logit_bias": dict,
    "ignore_eos": bool,
    "skip_special_tokens": bool,
    "regex": str,
    "choices": list,
    "grammar": str,
    "adapter": (str, dict),
    "cache": bool,
    "cache_salt": str,
    "max_context": int,
    "priority": int,
}
_CHAT_OPTIONS: dict[str, Kind] = {
    "chat_template_kwargs": dict,
    "thinking_budget": int,
    "show_schema": bool,
}
# What vLLM, llama-server and transformers call them.
_SYNONYMS = {
    "repetition_penalty": "repeat_penalty",
    "repeat_last_n": "penalty_last_n",
    "cache_prompt": "cache",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
}
_STRUCTURED_OUTPUTS = {"regex": "regex", "choice": "choices", "grammar": "grammar"}
_GENERATION_CONFIG: dict[str, tuple[str, Kind]] = {
    "max_new_tokens": ("max_tokens", int),
    "temperature": ("temperature", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repetition_penalty": ("repeat_penalty", float),
    "stop_strings": ("stop", (str, list)),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def read_options(body: Fields, *, chat: bool = True) -> Json:
    options = _generation_config(body)
    for synonym, name in _SYNONYMS.items():
        put(options, **{name: body.take(synonym, _OPTIONS[name])})
    for name, kind in (_OPTIONS | _CHAT_OPTIONS if chat else _OPTIONS).items():
        if name in body.left:
            options[name] = body.take(name, kind)
    _read_structured_outputs(body, options)
    put(options, overflow=read_overflow(body))
    if options.get("top_k") == -1:  # vLLM's way to turn it off.
        options["top_k"] = 0
    if stop := options.get("stop"):
        options["stop"] = [text for text in stop if text != ""] if isinstance(stop, list) else stop
    elif stop == "":
        options["stop"] = []
    if options.get("grammar") == "":
        del options["grammar"]
    return options


def read_limit(body: Fields, options: Json, *names: str) -> None:
    """The most tokens, under the last of its names that is given. -1 asks for no limit."""
    for name in ("n_predict", *names):
        if (limit := body.take(name, int, -1)) != -1:
            options["max_tokens"] = limit


def put(options: Json, **values: Any) -> None:
    """Set the options that were given."""
    options.update((name, value) for name, value in values.items() if value is not None)


def read_effort(fields: Fields, name: str, options: Json) -> None:
    """An effort turns thinking on or off, and reaches the templates that know its levels."""
    if fields.left.get(name) not in _EFFORTS:
        fields.hint(name, f"Use {', '.join(_EFFORTS)}.", unless=[""])
        return
    effort = fields.take(name, str)
    options.setdefault("thinking", effort != "none")
    if effort != "none":
        given = options.get("chat_template_kwargs", {})
        options["chat_template_kwargs"] = {"reasoning_effort": effort, **given}


def read_format(form: Fields, options: Json, *, nested: bool) -> None:
    """Chat completions put the schema one level further down than the other protocols."""
    kind = form.choice(
        "type", ("text", "json_object", "json_schema"), "" if not form.left else None
    )
    if kind == "json_object":
        options["schema"] = form.take("schema", dict, {"type": "object"})
    elif kind == "json_schema":
        holder = form.child("json_schema") if nested else form
        holder.ignore("name", "description", "strict")
        options["schema"] = holder.need("schema", dict)


def read_tool(tool: Fields, schema_name: str) -> Json:
    """A tool that is given flat, in the shape of chat completions."""
    function = {"name": tool.need("name", str)}
    if tool.left.get(schema_name) == []:  # How PHP and Lua write an empty object.
        del tool.left[schema_name]
    put(
        function, description=tool.take("description", str), parameters=tool.take(schema_name, dict)
    )
    put(function, strict=tool.take("strict", bool) or None)
    tool.hint("defer_loading", unless=[False])
    tool.hint("allowed_callers", unless=[["direct"]])
    return {"type": "function", "function": function}


def ignore_openai_bookkeeping(body: Fields) -> None:
    body.ignore("user", "safety_identifier", "service_tier", "metadata")
    body.ignore("prompt_cache_key", "prompt_cache_retention")
    cache = body.child("prompt_cache_options")
    cache.ignore("mode", "ttl", "comparison_response_id")
    cache.refuse("prewarm", "Ask for one token instead.", unless=[False])
    body.refuse("moderation")


def _read_structured_outputs(body: Fields, options: Json) -> None:
    """Constraints by vLLM's and llama-server's names. To ignore one would give a wrong answer."""
    structured = body.child("structured_outputs")
    for theirs, ours in _STRUCTURED_OUTPUTS.items():
        put(options, **{ours: structured.take(theirs, _OPTIONS[ours])})
    if structured.take("json_object", bool):
        options["schema"] = {"type": "object"}
    structured.refuse("structural_tag", "Use grammar.")
    for holder, name in (body, "json_schema"), (body, "guided_json"), (structured, "json"):
        schema = holder.take(name, (str, dict))
        put(options, schema=parse_json(schema, name) if isinstance(schema, str) else schema)


def _generation_config(body: Fields) -> Json:
    """transformers' settings, as an object or as its JSON text. The request's own fields win."""
    if (given := body.take("generation_config", (str, dict))) is None:
        return {}
    given = parse_json(given, "generation_config") if isinstance(given, str) else given
    config = body.adopt(given, "generation_config")
    options: Json = {}
    for theirs, (ours, kind) in _GENERATION_CONFIG.items():
        put(options, **{ours: config.take(theirs, kind)})
    if config.take("do_sample", bool) is False:
        options["temperature"] = 0
    config.ignore("transformers_version", "_from_model_config", "use_cache")
    config.ignore("bos_token_id", "pad_token_id")
    if (ends := config.take("eos_token_id", (int, list))) is not None:
        options["eos_token_id"] = (
            ends if isinstance(ends, list) else [ends]
        )  # The server checks it.
    config.refuse("max_length", "Use max_new_tokens.")
    config.refuse("num_return_sequences", "Use n.", unless=[1])
    for name in ("num_beams", "length_penalty"):
        config.refuse(name, unless=[1])
    for name in ("min_length", "min_new_tokens", "no_repeat_ngram_size"):
        config.refuse(name, unless=[0])
    for name in ("bad_words_ids", "suppress_tokens", "sequence_bias"):
        config.refuse(name, "Use logit_bias.", unless=[[]])
    return options
