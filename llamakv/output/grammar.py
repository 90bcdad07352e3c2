"""A request's constraints and tools, as llguidance's Lark grammars."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llamakv.options import Settings
from llamakv.output.values import types_of
from llamakv.reply_format import SLOT, ReplyFormat, fill
from llamakv.schema import alternatives, rewritten
from llamakv.tools import Tool

_SLOTS = {"id": "/[A-Za-z0-9]{9}/", "index": "/[0-9]{1,3}/", "key": "/[A-Za-z_][A-Za-z0-9_]{0,63}/"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")


def answer_grammar(
    form: ReplyFormat, settings: Settings, *, gap: str = "", may_reason: bool = False
) -> str | None:
    """For all that follows any reasoning, after `gap`. None if the model is free."""
    must_call = settings.tool_choice not in ("auto", "none")
    if not (must_call or settings.constrained):
        return None
    rules, choices, user = _Rules(form), [], None
    if settings.callable_tools:
        lead = form.call_openers[0][: -len(form.call_openers[0].lstrip())]
        choices.append(f"{_text(gap or lead)} {rules.calls(settings)}")
    if not must_call:
        opener = "".join(form.text_openers[:1])
        if settings.schema is not None:
            choices.append(f"{_text(gap + opener)} {rules.json(settings.schema.json)}")
        elif settings.choices is not None:
            choices.append(f"{_text(opener)} {rules.add(map(_text, settings.choices))}")
        else:
            choices.append(f"{_text(opener)} @user")
            user = _user_grammar(settings)
    if may_reason and form.reasoning is not None:
        choices.append(f"{_text(form.reasoning[0])} /(?s:.*)/")
    return rules.whole(choices, user)


def call_grammar(form: ReplyFormat, settings: Settings) -> str:
    """For calls that the model has begun of its own accord."""
    rules = _Rules(form)
    return rules.whole([rules.calls(settings)])


def _user_grammar(settings: Settings) -> str:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    if settings.regex is not None:
        wrapped = json.loads(LLMatcher.grammar_from_regex(settings.regex))
        return str(wrapped["grammars"][0]["lark_grammar"])
    return str(any_to_lark(settings.grammar or ""))


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def _pattern(pattern: str) -> str:
    parts = SLOT.split(pattern)
    return " ".join(_SLOTS[part] if n % 2 else _text(part) for n, part in enumerate(parts))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Keys that nobody asked for would be thrown away, and a model can invent them for ever."""
    properties, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list)
    if listed and properties and all(str(key) in properties for key in required):
        merged = not schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
        return schema if merged else {"additionalProperties": False, **schema}
    return schema


def _in_python(schema: Mapping[str, Any]) -> list[str]:
    """A string in single quotes, which is how some formats with Python's calls write one."""
    if schema.get("type") != "string" or not schema.keys().isdisjoint(
        ("pattern", "format", "const")
    ):
        return []
    times = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
    free = rf"""/'([^'\\\x00-\x1f]|\\['"\\nt]){times}'/"""
    return [_text(repr(value)) for value in schema["enum"]] if "enum" in schema else [free]


class _Rules:
    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._lines: list[str] = []
        self._names = (f"r{n}" for n in itertools.count())
        self._known: dict[str, str] = {}

    def whole(self, choices: list[str], user: str | None = None) -> str:
        grammars = [{"lark_grammar": "\n".join([f"start: {' | '.join(choices)}", *self._lines])}]
        grammars += [] if user is None else [{"name": "user", "lark_grammar": user}]
        return json.dumps({"grammars": grammars})

    def add(self, choices: Iterable[str], name: str = "", attribute: str = "") -> str:
        name = name or next(self._names)
        body = " | ".join(choice.strip() or '""' for choice in choices)
        self._lines.append(f"{name}{attribute}: {body}")
        return name

    def json(
        self, schema: Any, root: Mapping[str, Any] | None = None, compact: bool = False
    ) -> str:
        shared = {key: root[key] for key in ("$defs", "definitions") if root and key in root}
        # With fixed separators, whole keys are forced. What `lenient` skips is validated later.
        options = {"whitespace_flexible": False, "lenient": True, "coerce_one_of": True}
        options["json_allow_general_unicode_escapes"] = True
        separators = {"item_separator": ", ", "key_separator": ": "}
        whole = {**shared, **schema} if "$ref" in json.dumps(schema) else schema
        extension = options | {k: v.strip() if compact else v for k, v in separators.items()}
        return self.add(
            [f"%json {json.dumps(rewritten(whole, _closed) | {'x-guidance': extension})}"]
        )

    def calls(self, settings: Settings) -> str:
        form, tools = self._form, settings.callable_tools
        arguments = {tool.name: self._arguments(tool) for tool in tools}

        def heads(patterns: Sequence[str]) -> str:
            return self.add(
                f"{_pattern(fill(pattern, name=name))} {rule}"
                for pattern in patterns
                for name, rule in arguments.items()
            )

        first = heads([text.lstrip() for text in form.call_openers])
        several = settings.parallel_tool_calls and settings.tool_choice in ("auto", "required")
        more = f"{heads(form.call_separators)}*" if several and form.call_separators else ""
        return self.add([f"{first} {more} {_pattern(form.call_closer)}"])

    def _arguments(self, tool: Tool) -> str:
        schema = tool.parameters
        if not schema["properties"] and schema.keys().isdisjoint(
            ("anyOf", "oneOf", "allOf", "$ref")
        ):
            schema.setdefault("additionalProperties", False)
        if self._form.argument is None:
            return self.json(schema, compact='","' in self._form.call_openers[0])
        self._known.clear()
        return self._members(schema, schema, self._form.argument_separator)

    def _members(self, schema: Mapping[str, Any], root: Mapping[str, Any], separator: str) -> str:
        """The properties in their order, of which those that are not required may be left out."""
        properties, between = schema.get("properties") or {}, _text(separator)
        if not properties:
            if (rest := schema.get("additionalProperties", True)) is False:
                return self.add([""])
            member = self._member(None, rest, root)
            return self.add(["", f"{member} ({between} {member})*"])
        first = later = self.add([""])
        for key in reversed(sorted(properties) if self._form.quote else list(properties)):
            member = self._member(key, properties[key], root)
            optional = key not in schema.get("required", ())
            first = self.add([f"{member} {later}", *[first] * optional])
            later = self.add([f"{between} {member} {later}", *[later] * optional])
        return first

    def _member(self, key: str | None, schema: Any, root: Mapping[str, Any]) -> str:
        form, choices = self._form, []
        for one in alternatives(schema, root):
            types = types_of(one) or {"string"}
            bare = form.string_argument is not None and "string" in types
            pattern = (form.string_argument if bare else form.argument) or ""
            kind = min(types).replace("integer", "number")
            head, _, tail = fill(pattern, type=kind).partition("{value}")
            if key is not None:
                head, tail = (fill(text, key="\0").replace("\0", key) for text in (head, tail))
            if bare:
                value = self._bare(one, tail)
            elif form.quote:
                value = f"{self._quoted(one, root)} {_text(tail)}"
            else:
                value = f"{self.add([self.json(one, root), *_in_python(one)])} {_text(tail)}"
            choices.append(f"{_pattern(head) if key is None else _text(head)} {value}")
        return self.add(choices)

    def _bare(self, schema: Mapping[str, Any], tail: str) -> str:
        """A string that has no escapes, and what ends it."""
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return self.add(
                _text((v if isinstance(v, str) else json.dumps(v)) + tail) for v in values
            )
        body = f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"
        if isinstance(pattern := schema.get("pattern"), str) and "|" not in pattern:
            inner = re.sub(r"\\.|/", lambda m: "\\/" if m[0] == "/" else m[0], pattern)
            body = f"(?:{inner.removeprefix('^').removesuffix('$')})".replace("\n", "\\n")
            body = "(?s:.*)" * (pattern[:1] != "^") + body + "(?s:.*)" * (pattern[-1:] != "$")
        closer = tail.rstrip()
        if body == "(?s:.{0,})":  # Whitespace that the model leaves out must not trap it inside.
            closer = closer.lstrip()
        value = self.add([f"/{body}/ {_text(closer)}"], attribute="[lazy]")
        return f"{value} {_text(tail[len(tail.rstrip()) :])}"

    def _quoted(self, schema: Mapping[str, Any], root: Mapping[str, Any]) -> str:
        """A value with the format's own quotes, and bare keys."""
        if (known := self._known.get(key := json.dumps(schema))) is not None:
            return known
        name = self._known[key] = next(self._names)
        quote, choices = self._form.quote or "", []
        for kind in sorted(types_of(schema) or _EVERY_TYPE):
            if kind == "string":
                choices.append(f"{_text(quote)} {self._bare(schema, quote)}")
            elif kind == "object":
                choices.append(f'"{{" {self._members(schema, root, ",")} "}}"')
            elif kind == "array":
                item = self.add(
                    self._quoted(s, root) for s in alternatives(schema.get("items"), root)
                )
                fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
                times = f"{{{max(0, fewest - 1)},{'' if most is None else int(most) - 1}}}"
                more = "" if most in (0, 1) else f'("," {item}){times}'
                choices += ['"[" "]"'] * (not fewest) + [f'"[" {item} {more} "]"'] * (most != 0)
            else:
                choices.append(self.json({**schema, "type": kind}, root))
        return self.add(choices, name)
