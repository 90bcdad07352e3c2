"""Render a Jinja chat template in a sandbox, with what transformers offers to templates."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llamakv.core.errors import InvalidRequestError
from llamakv.prompt.markers import restore_ascii_escapes
from llamakv.prompt.template.budget import Exhausted
from llamakv.prompt.template.sandbox import Sandbox, run

_LONGEST = 1 << 20
_ANOTHER = "Engine(..., chat_template=...) or --chat-template"


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)
    return restore_ascii_escapes(text) if ensure_ascii else text


def _listed(value: Any) -> Any:
    if not isinstance(value, Iterator | jinja2.Undefined):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    return list(value) if isinstance(value, Iterator) else None


class ChatTemplate:
    """A compiled template. A syntax error is raised here, and any other by `render`."""

    def __init__(self, source: str) -> None:
        self.source = source
        environment = Sandbox(
            optimized=False,
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            undefined=jinja2.ChainableUndefined,
        )
        environment.filters.update(tojson=_tojson, from_json=json.loads)
        environment.globals.update(raise_exception=_raise_exception, strftime_now=strftime_now)
        if len(source) > _LONGEST:
            raise InvalidRequestError(
                f"The chat template has {len(source):,} characters. Pass one of at most "
                f"{_LONGEST:,} as {_ANOTHER}."
            )
        if "{{" not in source and "{%" not in source:
            raise InvalidRequestError(
                f"The chat template {source!r:.60} ignores the messages. "
                "Pass Jinja source, and not a template's name or path."
            )
        try:
            self._template = environment.metered(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequestError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                f"Pass a working one as {_ANOTHER}."
            ) from error
        except (RecursionError, SyntaxError, ValueError, MemoryError) as error:
            raise InvalidRequestError(
                f"The chat template cannot be compiled: {error!s:.200}. Pass a simpler one as "
                f"{_ANOTHER}."
            ) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return run(self._template, variables)
        except Exhausted as error:
            raise InvalidRequestError(
                f"The chat template {error} than these messages can need, so it was stopped. "
                f"Pass another as {_ANOTHER}."
            ) from error
        except Exception as error:  # A template is a program, and can fail like one.
            raise InvalidRequestError(
                f"The chat template refused these messages: {error!s:.1000}. Change the messages, "
                "or pass another template as Engine(..., chat_template=...)."
            ) from error
