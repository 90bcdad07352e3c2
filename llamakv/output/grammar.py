"""A request's constraints and tools, as llguidance's Lark grammars."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llamakv.core.options import Settings
from llamakv.core.reply_format import SLOT, ReplyFormat, fill
from llamakv.core.schema import alternatives, check_pattern, modernized, rewritten
from llamakv.core.tools import Tool
from llamakv.output.values import types_of

_SLOTS = {
    "id": "/[A-Za-z0-9]{9}/",
    "index": "/[0-9]{1,3}/",
    "key": r"""/[^\s<>"'=:,(){}\[\]\/]{1,64}/""",
}
_DATE, _TIME = (
    r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}",
)
_ZONE = r"(\.[0-9]{1,9})?(Z|[+-][0-9]{2}:[0-9]{2})"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}{_ZONE}$",
    "date-time": f"^{_DATE}T{_TIME}{_ZONE}$",
    "uuid": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "email": "^[A-Za-z0-9._%+-]{1,64}@[A-Za-z0-9.-]{1,253}$",
}
_PYTHON_WORDS = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}
_BARE_KEY = "{key}:{value}"
_ANY_ORDER = 6
"""Up to this many arguments may come in any order, which takes a rule for each subset of them."""
_MOST_RULES = 2048
"""In GBNF, whose converter takes quadratic time."""
_LONGEST = 16 << 20
"""Of a whole grammar. Each argument that has a reference repeats its tool's schema."""
_PLAIN_OBJECT = {"type", "properties", "required", "description", "title", "$defs", "definitions"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")


def answer_grammar(
    form: ReplyFormat, settings: Settings, *, gap: str = "", may_reason: bool = False
) -> str | None:
    """For all that follows any reasoning, after `gap`. None if the model is free."""
    must_call = settings.tool_choice not in ("auto", "none")
    if not (must_call or settings.constrained):
        return None
    rules = _Rules(form)
    choices = []
    user = None
    if settings.callable_tools:
        lead = form.call_openers[0][: -len(form.call_openers[0].lstrip())]
        choices.append(f"{_text(gap or lead)} {rules.calls(settings)}")
    if not must_call:
        opener = "".join(form.text_openers[:1])
        if settings.schema is not None:
            choices.append(f"{_text(gap + opener)} {rules.json(settings.schema.normal)}")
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

    check_pattern(settings.regex or settings.grammar or "", "it")
    if settings.regex is not None:
        wrapped = json.loads(LLMatcher.grammar_from_regex(settings.regex))
        return str(wrapped["grammars"][0]["lark_grammar"])
    if (count := (settings.grammar or "").count("::=")) > _MOST_RULES:
        raise ValueError(f"it has {count:,} rules, and the limit is {_MOST_RULES:,}")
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


def _named_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance ignores `propertyNames`, which is how pydantic writes a dict with set keys."""
    names = schema.get("propertyNames")
    if (
        not isinstance(names, dict)
        or not isinstance(names.get("enum"), list)
        or "properties" in schema
    ):
        return schema
    properties = dict.fromkeys(map(str, names["enum"]), schema.get("additionalProperties", {}))
    return {**schema, "properties": properties, "additionalProperties": False}


def _anchored(pattern: str) -> str:
    """A JSON Schema's pattern, which may match anywhere, as one that matches the whole."""
    parts = re.findall(r"\\.|\[(?:\\.|[^]\\])*+\]?|.", pattern, re.DOTALL)
    inner = "".join(part for part in parts if part not in ("^", "$")).replace("\n", "\\n")
    inner = re.sub(r"\\.|/", lambda found: "\\/" if found[0] == "/" else found[0], inner)
    return "(?s:.*)" * ("^" not in parts) + f"(?:{inner})" + "(?s:.*)" * ("$" not in parts)


def _in_python(schema: Mapping[str, Any]) -> list[str]:
    """Python's spellings, which some templates teach their models."""
    if schema.keys().isdisjoint(("enum", "const")) and schema.get("type") in _PYTHON_WORDS:
        return list(_PYTHON_WORDS[schema["type"]])
    if schema.get("type") != "string" or not schema.keys().isdisjoint(
        ("pattern", "format", "const")
    ):
        return []
    times = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
    free = rf"""/'([^'\\\x00-\x1f]|\\['"\\nt]){times}'/"""
    return [_text(repr(value)) for value in schema["enum"]] if "enum" in schema else [free]


class _Rules:
    """The rules of a Lark grammar that is being written."""

    def __init__(self, form: ReplyFormat) -> None:
        self._form = form
        self._lines: list[str] = []
        self._length = 0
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
        self._length += len(body)
        if self._length > _LONGEST:
            raise ValueError(f"its grammar takes over {_LONGEST:,} characters")
        return name

    def json(
        self, schema: Any, root: Mapping[str, Any] | None = None, compact: bool = False
    ) -> str:
        # With fixed separators, whole keys are forced. What `lenient` skips is validated later.
        options = {"whitespace_flexible": False, "lenient": True, "coerce_one_of": True}
        options["json_allow_general_unicode_escapes"] = True
        separators = {"item_separator": ", ", "key_separator": ": "}
        if root is not None and '"$ref": "#' in json.dumps(schema):
            if not re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(root)):
                root = {key: root[key] for key in ("$defs", "definitions") if key in root}
            text = json.dumps({**schema, "$defs": {"root": root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        whole = rewritten(rewritten(schema, modernized), _named_keys)
        if not re.search(
            r'"allOf": \[[^]]*}, {', json.dumps(whole)
        ):  # Closed parts cannot be merged.
            whole = rewritten(whole, _closed)
        extension = options | {k: v.strip() if compact else v for k, v in separators.items()}
        return self.add([f"%json {json.dumps(whole | {'x-guidance': extension})}"])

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
        self._known.clear()
        if (form := self._form).argument is not None:
            return self._members(schema, schema, form.argument, form.argument_separator)
        space = "" if (compact := '","' in form.call_openers[0]) else " "
        plain = {key for key, value in schema.items() if value is not False} <= _PLAIN_OBJECT
        if not (plain and self._in_any_order(schema)):
            return self.json(schema, compact=compact)
        members = self._members(schema, schema, f'"{{key}}":{space}{{value}}', f",{space}")
        return self.add([f'"{{" {members} "}}"'])

    def _in_any_order(self, schema: Mapping[str, Any]) -> bool:
        """A model that passes an optional argument over may want it later."""
        keys = schema.get("properties") or {}
        optional = any(key not in schema.get("required", ()) for key in keys)
        simple = all(json.dumps(key, ensure_ascii=False) == f'"{key}"' for key in keys)
        return optional and simple and 1 < len(keys) <= _ANY_ORDER and not self._form.quote

    def _members(
        self, schema: Mapping[str, Any], root: Mapping[str, Any], pattern: str, separator: str
    ) -> str:
        properties = schema.get("properties") or {}
        between = _text(separator)
        if not properties:
            if (rest := schema.get("additionalProperties", True)) is False:
                return self.add([""])
            member = self._member(None, rest, root, pattern)
            return self.add(["", f"{member} ({between} {member})*"])
        keys = sorted(properties) if self._form.quote else list(properties)
        members = {key: self._member(key, properties[key], root, pattern) for key in keys}
        required = members.keys() & schema.get("required", ())

        @functools.cache
        def after(written: frozenset[str]) -> str:
            lead = between * bool(written)
            left = (key for key in keys if key not in written)
            more = [f"{lead} {members[key]} {after(written | {key})}" for key in left]
            return self.add(more + [""] * (required <= written))

        if self._in_any_order(schema):
            return after(frozenset())
        first = later = self.add([""])
        for key in reversed(keys):
            first = self.add([f"{members[key]} {later}", *[first] * (key not in required)])
            later = self.add(
                [f"{between} {members[key]} {later}", *[later] * (key not in required)]
            )
        return first

    def _member(self, key: str | None, schema: Any, root: Mapping[str, Any], pattern: str) -> str:
        form = self._form
        choices = []
        for one in alternatives(rewritten(schema, modernized), root):
            types = types_of(one) or {"string"}
            bare = form.string_argument if "string" in types else None
            kind = min(types).replace("integer", "number")
            head, _, tail = fill(bare or pattern, type=kind).partition("{value}")
            if key is not None:
                head, tail = (fill(text, key="\0").replace("\0", key) for text in (head, tail))
            if bare:
                value = self._bare(one, tail)
            elif form.quote:
                value = f"{self._quoted(one, root)} {_text(tail)}"
            else:
                pythonic = _in_python(one) if form.argument else []
                value = f"{self.add([self.json(one, root), *pythonic])} {_text(tail)}"
            choices.append(f"{_pattern(head) if key is None else _text(head)} {value}")
        return self.add(choices)

    def _bare(self, schema: Mapping[str, Any], tail: str) -> str:
        """A string that has no escapes, and what ends it."""
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return self.add(
                _text((v if isinstance(v, str) else json.dumps(v)) + tail) for v in values
            )
        body = f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"
        if isinstance(
            pattern := schema.get("pattern", _FORMATS.get(schema.get("format", ""))), str
        ):
            body = _anchored(pattern)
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
        quote = self._form.quote or ""
        choices = []
        for kind in sorted(types_of(schema) or _EVERY_TYPE):
            if kind == "string":
                choices.append(f"{_text(quote)} {self._bare(schema, quote)}")
            elif kind == "object":
                choices.append(f'"{{" {self._members(schema, root, _BARE_KEY, ",")} "}}"')
            elif kind == "array":
                item = self.add(
                    self._quoted(s, root) for s in alternatives(schema.get("items"), root)
                )
                fewest = int(schema.get("minItems", 0))
                most = schema.get("maxItems")
                times = f"{{{max(0, fewest - 1)},{'' if most is None else int(most) - 1}}}"
                more = "" if most in (0, 1) else f'("," {item}){times}'
                choices += ['"[" "]"'] * (not fewest) + [f'"[" {item} {more} "]"'] * (most != 0)
            else:
                choices.append(self.json({**schema, "type": kind}, root))
        return self.add(choices, name)
