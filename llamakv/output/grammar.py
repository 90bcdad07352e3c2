"""A request's constraints and tools, as llguidance's Lark grammars."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from llamakv.core.json_schema.normal import nodes
from llamakv.core.options import Settings
from llamakv.core.reply_format import TAG, ReplyFormat, reasoning_pairs, units
from llamakv.core.schema import check_pattern
from llamakv.output.argument_rules import Arguments
from llamakv.output.lark import ANYTHING, Lark, text
from llamakv.output.layout import Node, layout_of
from llamakv.output.number_rules import is_range
from llamakv.output.value_rules import Values

_MOST_RULES = 2048
"""In GBNF, whose converter takes quadratic time."""
_SHORT_NUMBER = re.compile(r"-?[0-9.]{1,15}")
"""llguidance's own JSON would round any other, such as a 64-bit id."""


def answer_grammar(
    form: ReplyFormat, settings: Settings, *, gap: str | None = None, may_reason: bool = False
) -> str | None:
    """For all that follows any reasoning, which a `gap` says there was. None if it is free."""
    must_call = settings.tool_choice not in ("auto", "none")
    if not (must_call or settings.constrained):
        return None
    lark = Lark()
    choices = []
    user = None
    after_reasoning = gap is not None
    if settings.callable_tools:
        spaced = after_reasoning or any(opener[0].isspace() for opener in form.call_openers)
        choices.append(f"{lark.gap if spaced else ''} {_calls(lark, form, settings)}")
    if not must_call:
        opener = lark.rule(map(lark.markup, form.text_openers or [""]))
        if settings.schema is not None:
            # A choice costs a step, which counts for little beside reasoning.
            maybe = "?" if after_reasoning else ""
            if any(map(_needs_own_rules, nodes(root := settings.schema.normal))):
                value = Values(lark, ReplyFormat(), space=f'" "{maybe}').answer(root)
            else:
                value = lark.json(root, colon=f": {maybe}")
            choices.append(f"{lark.gap if after_reasoning else ''} {opener} {value}")
        elif settings.choices is not None:
            choices.append(f"{opener} {lark.rule(map(text, settings.choices))}")
        else:
            choices.append(f"{opener} @user")
            user = _user_grammar(settings)
    if may_reason:
        choices += [f"{lark.markup(opener)} {ANYTHING}" for opener, _ in reasoning_pairs(form)]
    return lark.whole(choices, user)


def call_grammar(form: ReplyFormat, settings: Settings) -> str:
    """For calls that the model has begun of its own accord."""
    lark = Lark()
    return lark.whole([_calls(lark, form, settings)])


def _needs_own_rules(node: Node) -> bool:
    """Whether llguidance's JSON would get its numbers wrong, or deny it a line break."""
    may_break = node.get("type") in ("array", "object") and not node.get("required")
    return may_break or is_range(node) or _has_long_number(node.get("enum"))


def _has_long_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_long_number, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float) and not _SHORT_NUMBER.fullmatch(repr(value))


def _user_grammar(settings: Settings) -> str:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    check_pattern(settings.regex or settings.grammar or "", "it")
    if settings.regex is not None:
        wrapped = json.loads(LLMatcher.grammar_from_regex(settings.regex))
        return str(wrapped["grammars"][0]["lark_grammar"])
    if (count := (settings.grammar or "").count("::=")) > _MOST_RULES:
        raise ValueError(f"it has {count:,} rules, and the limit is {_MOST_RULES:,}")
    return str(any_to_lark(settings.grammar or ""))


def _calls(lark: Lark, form: ReplyFormat, settings: Settings) -> str:
    values = Values(lark, form)

    def arguments(node: Node) -> str:
        if form.argument is None:
            return values.one(node)
        return Arguments(lark, layout_of(form), values).listed(node)

    tools = {tool.name: values.tool(tool.parameters, arguments) for tool in settings.callable_tools}
    first = _named(lark, [opener.lstrip() for opener in form.call_openers], tools)
    closer = lark.markup(form.call_closer)
    several = settings.parallel_tool_calls and settings.tool_choice in ("auto", "required")
    if not (several and form.call_separators):
        return lark.rule([f"{first} {closer}"])
    more = _named(
        lark, [_with_break(text, form.call_closer) for text in form.call_separators], tools
    )
    # A line break after a call must not commit the model to another.
    return lark.rule([f"{first} {more}* {closer} {lark.gap}"])


def _with_break(separator: str, closer: str) -> str:
    """Nor may it keep the model from another, where the template has none between two tags."""
    rest = separator.removeprefix(closer)
    sides = [*units(closer)[-1:], *units(rest)[:1]]
    between_tags = closer and rest != separator and all(map(TAG.fullmatch, sides))
    return f"{closer}\n{rest}" if between_tags else separator


def _named(lark: Lark, patterns: Sequence[str], tools: Mapping[str, str]) -> str:
    """Any of these openers or separators, with any tool's name and then that tool's arguments."""
    endings = defaultdict(list)
    for pattern in patterns:
        before, _, after = pattern.partition("{name}")
        endings[before].append("{name}" + after)
    choices = []
    for before, afters in endings.items():
        named = (
            f"{lark.rule(lark.markup(after, name=name) for after in afters)} {arguments}"
            for name, arguments in tools.items()
        )
        choices.append(f"{lark.markup(before)} {lark.rule(named)}")
    return lark.rule(choices)
