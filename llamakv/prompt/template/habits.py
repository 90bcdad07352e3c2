"""What some models write, although their templates do not show it."""

from collections.abc import Iterable
from dataclasses import replace

from llamakv.core.reply_format import TAG, ReplyFormat


def known_calls(form: ReplyFormat, prompt: str) -> ReplyFormat | None:
    """The calls of a model whose template lists tools, as in this prompt, but writes no calls."""
    if "<|im_start|>system\nList of tools: " not in prompt:  # LFM2
        return None
    return replace(
        form,
        call_openers=("<|tool_call_start|>[{name}(",),
        call_separators=("), {name}(",),
        call_closer=")]<|tool_call_end|>",
        argument="{key}={value}",
        argument_separator=", ",
    )


def with_habits(form: ReplyFormat) -> ReplyFormat:
    """A derived format, with the other spellings that its models are known to use."""
    first = form.call_openers[0].lstrip()
    if first.startswith("to=functions.{name}<|channel|>"):
        return _harmony(form)
    if first.startswith("to={name}<|message|>"):  # Muse
        return _also(
            form,
            text_openers=[" to=commentary<|message|>"],
            text_closers=["<|eom|><|start|>assistant"],
        )
    if first.startswith('{"name"'):  # Llama 3
        typed = first.replace("{", '{"type": "function", ', 1)
        tagged = [f"<|python_tag|>{first}", f"<|python_tag|>{typed}"]
        return _also(form, call_openers=[typed, *tagged, first.replace(" ", "")])
    if first.startswith("<tool_call>\n<function="):  # Qwen3-Coder
        return _also(form, call_openers=[first.removeprefix("<tool_call>\n")])
    if first.startswith("<|tool_calls_section_begin|>"):  # Kimi K2
        call = first.removeprefix("<|tool_calls_section_begin|>")
        return _also(form, call_openers=[call], call_separators=[call])
    if (invoke := "<|content_invoke_tool_json|>") in first:  # Inkling
        # The name in the JSON counts. The one before it may be missing, or differ.
        named = "{name}" + invoke
        others = (o.replace(named, w + invoke) for o in form.call_openers for w in ("", "{type}"))
        return _also(form, call_openers=others)
    if first.startswith("Action:\n```json"):  # Command R+
        return replace(form, call_closer=form.call_closer.replace("]```", "]\n```"))
    if first.startswith("<ifm|tool_calls>"):  # K2 has a tag for each level of effort.
        tags = ("ifm|think_fast", "ifm|think_faster")
        return replace(form, other_reasoning=tuple((f"<{t}>\n", f"</{t}>") for t in tags))
    if form.reasoning and form.reasoning[1].endswith(response := "<|open|>response<|sep|>"):
        return replace(form, other_reasoning=((form.reasoning[0], response),))  # Kimi K3
    if first == "<tool_call>{name}\n" and (form.argument or "").endswith("</arg_value>"):  # Ling
        return replace(form, argument_separator="\n")
    return form


def _harmony(form: ReplyFormat) -> ReplyFormat:
    """gpt-oss names the tool before or after the channel, and may say what the content is."""
    kinds = (" <|constrain|>json", " json", " code", "")
    headers = [
        f"{header}{kind}<|message|>"
        for channel in ("commentary", "analysis")
        for header in (
            f"<|channel|>{channel} to=functions.{{name}}",
            f" to=functions.{{name}}<|channel|>{channel}",
        )
        for kind in kinds
    ]
    texts = [f"<|channel|>final{kind}<|message|>" for kind in kinds]
    form = _also(
        form,
        call_openers=headers,
        text_openers=[*texts, "<|channel|>commentary<|message|>"],
        text_closers=["<|end|><|start|>assistant", "<|channel|>commentary to=assistant"],
    )
    if "<|constrain|> json" not in form.call_openers[0]:
        return form
    # LLM-jp's tokenizer puts a space after each special token.
    bases = [form.call_openers[0], "<|channel|>commentary to=functions.{name}<|message|>"]
    pairs = [(_spaced(form.reasoning[0]), _spaced(form.reasoning[1]))] if form.reasoning else []
    finals = ["<|channel|>final<|message|>", "<|channel|>final <|constrain|> json<|message|>"]
    return _also(
        replace(form, other_reasoning=tuple(pairs)),
        text_openers=map(_spaced, finals),
        call_openers=map(_spaced, bases),
        call_separators=map(_spaced, form.call_separators),
    )


def _spaced(text: str) -> str:
    return TAG.sub(r"\g<0> ", text).replace("> <", "><")


def _also(form: ReplyFormat, **spellings: Iterable[str]) -> ReplyFormat:
    more = {
        field: tuple(dict.fromkeys([*getattr(form, field), *texts]))
        for field, texts in spellings.items()
    }
    return replace(form, **more)  # type: ignore[arg-type]
