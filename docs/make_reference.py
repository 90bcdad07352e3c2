"""Write `reference.md` and `options.md` from the docstrings: python -m docs.make_reference"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from pydantic import ByteSize

import llamakv
from llamakv.core.options import Settings

DOCS = Path(__file__).parent
_NOTICE = "<!-- Written from the docstrings by `python -m docs.make_reference`. Edit those. -->"
_OPTIONS = {
    "EngineConfig": "options.md#engine-options",
    "EngineOptions": "options.md#engine-options",
    "RequestOptions": "options.md#request-options",
}
_TOPICS = {
    "Engines": ("api.engine", "api.remote", "api.protocols"),
    "Replies": ("api.reply", "api.rows", "api.embedding"),
    "Conversations and documents": ("api.chat", "api.documents", "prompt"),
    "Blocking twins": ("api.blocking",),
    "Options": ("core.config", "core.options", "core.tools", "core.reply_format"),
    "Events and results": ("core.events", "core.results", "core.scores"),
    "State": ("core.model_info", "core.stats", "core.progress"),
    "Dropping tokens": ("cache.policies", "core.view"),
    "Stores": ("core.store",),
    "Serving": ("server", "ray"),
    "Testing": ("testing",),
    "Errors": ("core.errors",),
}
"""The modules whose public names each section has."""
_BUILT_BY_USERS = ("Engine", "BlockingEngine", "RemoteEngine", "FakeEngine", "ModelPool")
_OPTIONS_PAGE = """# Options

{notice}

The [limits on input](limits.md) have a page of their own.

## Engine options

Pass them as keywords of `Engine`, or together as `config=EngineConfig(...)`.

{engine}

## Request options

A request overrides its conversation or document set, then the engine's `defaults`, then the
sampling settings in the model's file, then this table. None is the same as leaving an option out.

Sampling applies `logit_bias`, the penalties, `logits_processor`, any constraint, `top_k`, `top_p`
and `min_p`, and `temperature`, in that order.

{request}
"""


def public_objects() -> dict[str, Any]:
    """Each released name, without the leading `llamakv.`, and its definition."""
    package: Any = griffe.load("llamakv", search_paths=[DOCS.parent], docstring_parser="google")
    return {
        prefix + str(name): module[str(name)]
        for prefix, module in (
            ("", package),
            ("server.", package["server"]),
            ("ray.", package["ray"]),
            ("testing.", package["testing"]),
        )
        for name in module.exports
    }


def members_of(kind: Any) -> dict[str, Any]:
    """A class's public fields and methods, its bases' first."""
    members = {n: m for base in (*kind.mro()[::-1], kind) for n, m in base.members.items()}
    return {
        name: member
        for name, member in members.items()
        if not name.startswith("_") and (member.docstring or not _is_internal(member))
    }


def pages() -> dict[Path, str]:
    objects = public_objects()
    engine_defaults = {name: f.default for name, f in llamakv.EngineConfig.model_fields.items()}
    engine_defaults["defaults"] = None
    request_defaults = {name: getattr(Settings(), name) for name in Settings.__annotations__}
    options = _OPTIONS_PAGE.format(
        notice=_NOTICE,
        engine=_option_table(objects["EngineConfig"], engine_defaults),
        request=_option_table(objects["RequestOptions"], request_defaults),
    )
    return {
        DOCS / "options.md": options,
        DOCS / "reference.md": "\n\n".join(filter(None, _reference(objects))) + "\n",
    }


def _is_internal(member: Any) -> bool:
    """An attribute that is only assigned, and not declared as a field."""
    return bool(member.is_attribute and not member.annotation and "property" not in member.labels)


def _option_table(kind: Any, defaults: dict[str, Any]) -> str:
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for name, member in members_of(kind).items():
        text, default = _one_line(member), defaults[name]
        if stated := re.search(r" Default: (.*?)\.(?= |$)", text):
            text, shown = text.replace(stated[0], ""), stated[1]
        elif isinstance(default, ByteSize):
            shown = default.human_readable()
        else:
            shown = "" if default in (None, (), {}) else f"`{default!r}`"
        rows.append(f"| `{name}` | {shown} | {text} |")
    return "\n".join(rows)


def _reference(objects: dict[str, Any]) -> Iterator[str]:
    yield f"# Reference\n\n{_NOTICE}"
    yield "Every public name of `llamakv`. [Options](options.md) has the keywords of `**options`."
    yield " · ".join(f"[{topic}](#{topic.lower().replace(' ', '-')})" for topic in _TOPICS)
    left = dict(objects)
    for topic, modules in _TOPICS.items():
        yield f"## {topic}"
        for module in modules:
            for name, item in list(left.items()):
                if item.canonical_path.startswith(f"llamakv.{module}."):
                    yield from _entry(name, left.pop(name))
    if left:
        raise LookupError(f"No section has {', '.join(left)}. Add their modules to _TOPICS.")


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}"
    if item.is_function:
        yield f"`{_signature(name, item)}`"
    elif item.is_attribute:
        yield f"`{item.value}`"
    elif item.name in _BUILT_BY_USERS:
        yield f"`{_signature(name, item['__init__'], returns=False)}`"
    elif name.endswith("Error"):
        yield "Derives from " + " and ".join(f"`{base}`" for base in item.bases) + "."
    yield from _docstring(item)
    if name in _OPTIONS:
        yield f"[Options]({_OPTIONS[name]}) describes each."
    elif item.is_class:
        yield from _members(name, item)


def _members(name: str, kind: Any) -> Iterator[str]:
    members = members_of(kind)
    if name.endswith("Protocol"):
        twin = name.removesuffix("Protocol")
        yield f"As in [{twin}](#{twin.lower()}): {', '.join(f'`{n}`' for n in members)}."
        return
    if name.startswith("Blocking"):
        twin = name.removeprefix("Blocking")
        same = [n for n in dir(getattr(llamakv, name)) if n[0] != "_"]
        members = {n: member for n, member in members.items() if member.docstring}
        listed = ", ".join(f"`{n}`" for n in same if n not in members)
        yield f"As in [{twin}](#{twin.lower()}), with no `await`: {listed}."
    if fields := {n: member for n, member in members.items() if member.is_attribute}:
        rows = (f"| `{n}` | {_type(field)} | {_one_line(field)} |" for n, field in fields.items())
        yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *rows])
    for own, method in members.items():
        if method.is_function:
            yield f"#### {name}.{own}"
            yield f"`{_signature(own, method)}`"
            yield from _docstring(method)


def _type(field: Any) -> str:
    if not field.annotation:
        return ""
    is_argument = field.value and field.parent.module.name in ("policies", "reply_format")
    text = f"{field.annotation} = {field.value}" if is_argument else str(field.annotation)
    return "`" + text.replace("|", "\\|") + "`"


def _signature(name: str, function: Any, *, returns: bool = True) -> str:
    """Without the parameters' types, which their descriptions give in words."""
    parts: list[str] = []
    for parameter in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value)
        if parameter.kind.value == "keyword-only" and "*" not in parts:
            parts.append("*")
        if stars:
            parts.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    result = f" -> {function.returns}" if returns else ""
    return f"{'async ' * ('async' in function.labels)}{name}({', '.join(parts)}){result}"


def _docstring(item: Any) -> Iterator[str]:
    for section in item.docstring.parse(warnings=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters":
                yield "\n".join(f"- `{p.name}`: {_joined(p.description)}" for p in section.value)
            case "returns":
                yield f"Returns: {_joined(section.value[0].description)}"
            case "raises":
                errors = (f"- `{e.annotation}`: {_joined(e.description)}" for e in section.value)
                yield "Raises:\n\n" + "\n".join(errors)


def _one_line(item: Any) -> str:
    return _joined(item.docstring.value)


def _joined(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
