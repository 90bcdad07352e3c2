"""Render a Jinja chat template in a sandbox, with what transformers offers to templates."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamakv.errors import InvalidRequestError
from llamakv.prompt.markers import restore_ascii_escapes


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)
    return restore_ascii_escapes(text) if ensure_ascii else text


def _listed(value: Any) -> Any:
    if not isinstance(value, Iterator | jinja2.Undefined):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return list(value) if isinstance(value, Iterator) else None


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi's templates keep a list of their own. Messages reach a template as copies."""
        edits_list = type(obj) is list and attr in ("append", "pop")
        return edits_list or super().is_safe_attribute(obj, attr, value)


class ChatTemplate:
    """A compiled template. A syntax error is raised here, and any other by `render`."""

    def __init__(self, source: str) -> None:
        self.source = source
        environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            undefined=jinja2.ChainableUndefined,
        )
        environment.filters.update(tojson=_tojson, from_json=json.loads)
        environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        if "{{" not in source and "{%" not in source:
            raise InvalidRequestError(
                f"The chat template {source!r:.60} ignores the messages. "
                "Pass Jinja source, and not a template's name or path."
            )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Pass a working one as Engine(..., chat_template=...) or --chat-template."
            ) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and can fail like one.
            raise InvalidRequestError(
                f"The chat template refused these messages: {error}. Change the messages, or pass "
                "another template as Engine(..., chat_template=...)."
            ) from error
